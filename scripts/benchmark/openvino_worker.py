"""Runs OpenVINO GenAI in its own environment, and times the batches that arrive on stdin."""

import json
import sys
import time

import openvino_genai as genai


def run_batch(pipeline, prompts: list[str], num_tokens: int) -> tuple[list[dict], str]:
    """Each prompt's timing, and the first one's reply."""
    config = genai.GenerationConfig(max_new_tokens=num_tokens, ignore_eos=True)
    config.apply_chat_template = False
    sent_at = time.perf_counter()
    handles = [pipeline.add_request(index, text, config) for index, text in enumerate(prompts)]
    times: list[list[float]] = [[] for _ in prompts]
    token_ids: list[list[int]] = [[] for _ in prompts]
    while pipeline.has_non_finished_requests():
        pipeline.step()
        now = time.perf_counter()
        for handle, own_times, own_ids in zip(handles, times, token_ids, strict=True):
            while handle.can_read():
                new = [each for output in handle.read().values() for each in output.generated_ids]
                own_ids += new
                own_times += [now] * len(new)
    timings = [
        {
            "sent_at": sent_at,
            "event_times": own_times,
            "ended_at": own_times[-1],
            "num_input_tokens": pipeline.get_tokenizer().encode(text).input_ids.shape[1],
            "num_cached_tokens": 0,
            "num_output_tokens": len(own_times),
        }
        for text, own_times in zip(prompts, times, strict=True)
    ]
    return timings, pipeline.get_tokenizer().decode(token_ids[0])


def main(gguf: str, threads: str, batched_tokens: str, caches_prefixes: str) -> None:
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = int(batched_tokens)
    scheduler.enable_prefix_caching = caches_prefixes == "True"
    scheduler.cache_size = 2
    properties = {"INFERENCE_NUM_THREADS": int(threads)}
    pipeline = genai.ContinuousBatchingPipeline(gguf, scheduler, "CPU", properties)
    for line in sys.stdin:
        print("timings", json.dumps(run_batch(pipeline, *json.loads(line))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
