"""Video by every front end, and the real SmolVLM2 through Triton against transformers."""

import base64
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import transformers
from PIL import Image

from halimede import LLM, EndpointHandler, InvalidRequest, SamplingParams, cli
from halimede.processing.images.video_file import VideoFile
from halimede.protocol.schema import GenerateRequest
from halimede.serving.client import Client
from tests.llm.test_neighbours import Stall
from tests.pictures import conversation, drawing, load_image_oracle, make_image_checkpoint, noise
from tests.servers import ROOT, halimede_serve
from tests.serving.triton.streams import Failed, ask
from tests.videos import SMOLVLM2, film, numbered, video_part, video_uri, whole_processor_inputs

GREEDY = SamplingParams(temperature=0, max_tokens=8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_image_checkpoint(tmp_path_factory.mktemp("video"), "qwen3_vl")


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    (path := tmp_path_factory.mktemp("clip") / "a clip.mp4").write_bytes(film(30))
    return path


@pytest.fixture(scope="module")
def wanted(model, clip):
    with LLM(model, num_blocks=64) as llm:
        return llm.chat(conversation(video_part(clip), "what?"), GREEDY)[0]


def test_generate_takes_videos_as_vllm_does(model, clip, wanted):
    frames = [numbered(number) for number in range(4)]
    with LLM(model, num_blocks=64) as llm:

        def answer(video, prompt=wanted.prompt):
            return llm.generate({"prompt": prompt, "multi_modal_data": {"video": video}}, GREEDY)[0].outputs

        assert answer(clip) == answer([clip]) == wanted.outputs != answer(frames)
        array = np.stack(frames)
        assert answer(frames) == answer(array) == answer([array]) == answer((array, {"fps": 1})) == answer(list(array))
        assert answer([frames, clip], wanted.prompt * 2) != answer([clip, frames], wanted.prompt * 2)


def test_the_generate_command_takes_a_file(model, clip, wanted, capsys):
    flags = "--prompt", "what?", "--temperature", "0", "--max-new-tokens", "8", "--num-blocks", "64"
    assert cli.main(["generate", str(model), "--video", str(clip), *flags]) == 0
    assert capsys.readouterr().out == wanted.outputs[0].text + "\n"


def test_the_gateway_and_triton(model, clip, wanted):
    text, data = wanted.outputs[0].text, clip.read_bytes()
    with (
        halimede_serve(model, "--num-blocks", "64", "--served-model-name", "m") as server,
        openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0) as client,
    ):

        def chat(video):
            messages = conversation(video_part(video), "what?")
            return client.chat.completions.create(model="m", messages=messages, temperature=0, max_tokens=8)

        with ThreadPoolExecutor(2) as threads:
            good, bad = threads.submit(chat, data), threads.submit(chat, data[:-300])
        assert good.result().choices[0].message.content == text
        with pytest.raises(openai.BadRequestError, match=r"video\.0: is corrupt"):
            bad.result()
        with pytest.raises(openai.BadRequestError, match="only under --allowed-local-media-path"):
            chat(clip.as_uri())

        parts = [{"type": "input_video", "video_url": video_uri(data)}, {"type": "input_text", "text": "what?"}]
        items = [{"role": "user", "content": parts}]
        assert client.responses.create(model="m", input=items, temperature=0, max_output_tokens=8).output_text == text

        with Client(server.grpc) as triton:
            inputs = {"model": triton.model, "text_input": wanted.prompt, "exclude_input_in_output": True}
        inputs["sampling_parameters"] = {"temperature": 0, "max_tokens": 8}
        (response,) = ask(server, video=np.array([base64.b64encode(data)], object), **inputs)
        assert response["text_output"] == [text.encode()]
        with pytest.raises(Failed, match=r"invalid_argument: video\.0: is corrupt"):
            ask(server, video=np.array([b"AAAA"], object), **inputs)

        command = [sys.executable, ROOT / "client/client_stream.py", "--url", server.grpc, "--max_output_len", "8"]
        command += ["--content", f"video_url:{clip}", "--content", "text:what?"]
        assert subprocess.run(command, capture_output=True, timeout=120).stdout.decode() == text + "\n"


def test_the_handler(model, clip, wanted):
    parameters = {"do_sample": False, "max_new_tokens": 8}
    with closing(EndpointHandler(model, num_blocks=64)) as handler:
        reply = handler(
            {"inputs": {"text": wanted.prompt, "videos": video_uri(clip.read_bytes())}, "parameters": parameters}
        )
        assert reply == {"generated_text": wanted.prompt + wanted.outputs[0].text}
        with pytest.raises(InvalidRequest, match="--allowed-local-media-path"):
            handler({"inputs": {"text": wanted.prompt, "videos": [clip.as_uri()]}})


def test_images_are_served_while_every_thread_for_videos_is_busy(model, clip, monkeypatch):
    def begin(part):
        woken = threading.Event()
        request = GenerateRequest(messages=conversation(part), sampling=GREEDY)
        return llm.frontend.open(request, woken.set), woken

    with LLM(model, num_blocks=128) as llm, Stall(monkeypatch, VideoFile, "frames") as stall:
        videos = [begin(video_part(clip)) for _ in range(4)]
        assert all(stall.reached.acquire(timeout=20) for _ in videos)
        _, woken = begin(noise(16, 16))
        assert woken.wait(20) and not any(woken.is_set() for _, woken in videos)


def oracle_from_parts(path, question):
    """transformers' sampling, text and PIL resize for SmolVLM2, which it puts together only with torchvision."""
    from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE, SmolVLMProcessor
    from transformers.models.smolvlm.video_processing_smolvlm import SmolVLMVideoProcessor
    from transformers.video_utils import load_video

    sampler, tokenizer = (
        kind.from_pretrained(SMOLVLM2) for kind in (SmolVLMVideoProcessor, transformers.AutoTokenizer)
    )
    frames, about = load_video(str(path), backend="pyav", sample_indices_fn=sampler.sample_frames)
    names = {name: getattr(tokenizer, name) for name in ("image_token", "fake_image_token", "global_image_token")}
    span = SmolVLMProcessor.replace_video_token(
        SimpleNamespace(image_seq_len=64, **names), {"video_metadata": [about]}, 0
    )
    messages = conversation({"type": "video"}, question)
    text = tokenizer.apply_chat_template(
        messages, chat_template=DEFAULT_CHAT_TEMPLATE, tokenize=False, add_generation_prompt=True
    )
    cutter = transformers.SmolVLMImageProcessorPil.from_pretrained(SMOLVLM2, do_image_splitting=False)
    pixels = cutter([list(map(Image.fromarray, frames))], return_tensors="pt")["pixel_values"]
    return {
        **tokenizer(text.replace("<video>", span), add_special_tokens=False, return_tensors="pt"),
        "pixel_values": pixels,
    }


def oracle_whole(path, question):
    pytest.importorskip("torchvision")
    return whole_processor_inputs(transformers.AutoProcessor.from_pretrained(SMOLVLM2), (path, question))


@pytest.mark.long
@pytest.mark.parametrize("oracle", [oracle_from_parts, oracle_whole])
def test_the_real_smolvlm2_has_the_tokens_and_the_answer_of_transformers(tmp_path, oracle):
    shapes = [drawing("ellipse", "red"), drawing("rectangle", "blue")]
    frames = [shapes[number // 48].rotate(0, translate=(number - 48, 0), fillcolor="white") for number in range(96)]
    (path := tmp_path / "shapes.mp4").write_bytes(film(frames, rate=24))
    inputs = oracle(path, question := "Describe this video.")
    ids = inputs["input_ids"][0].tolist()
    output = load_image_oracle(SMOLVLM2).generate(**inputs, do_sample=False, max_new_tokens=40)[0, len(ids) :].tolist()

    with (
        halimede_serve(SMOLVLM2, "--kv-cache-dtype", "float32", "--num-blocks", "64") as server,
        openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0) as client,
    ):
        messages, more = conversation(video_part(path.read_bytes()), question), {"return_token_ids": True}
        reply = client.chat.completions.create(
            model=SMOLVLM2, messages=messages, temperature=0, max_tokens=40, extra_body=more
        )
    print(len(ids), "prompt tokens:", reply.choices[0].message.content)
    assert reply.prompt_token_ids == ids and reply.choices[0].token_ids == output
