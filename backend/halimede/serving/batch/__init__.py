"""OpenAI's batch files: a request on each line in, and a result on each line out. An interrupted run resumes."""
