// The Vercel AI SDK calls a tool and prints the answer. It reads OPENAI_BASE_URL and OPENAI_API_KEY.
import { openai } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const echo = tool({ inputSchema: z.object({ text: z.string() }), execute: async ({ text }) => text.toUpperCase() });
const run = process.argv[2] === "stream" ? streamText : generateText;
const result = await run({ model: openai("m"), prompt: "Go.", tools: { echo }, stopWhen: stepCountIs(3) });
console.log(await result.text);
