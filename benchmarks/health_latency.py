"""How long /health takes while a server decodes and encodes 24-megapixel photos.

vlm serve &
python benchmarks/health_latency.py http://127.0.0.1:8000
"""

import base64
import io
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import PIL.Image

from vlm.inputs.samples import SAMPLE_PHOTOS


def request_body(index: int) -> bytes:
    """The grain makes the file as large as a camera's, and new to every cache."""
    photo = PIL.Image.open(list(SAMPLE_PHOTOS.values())[index % len(SAMPLE_PHOTOS)]).resize((6000, 4000))
    grain = np.random.default_rng().integers(0, 24, (4000, 6000, 3), dtype=np.uint8)
    file = io.BytesIO()
    PIL.Image.fromarray(np.minimum(np.asarray(photo), 231) + grain).save(file, "JPEG", quality=95)
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url, "detail": "high" if index == 0 else "low"}}]
    return json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 8}).encode()


def main(url: str) -> None:
    bodies, waits = list(map(request_body, range(8))), []
    with ThreadPoolExecutor(len(bodies)) as pool, httpx.Client(base_url=url, timeout=600) as client:
        answers = [pool.submit(client.post, "/v1/chat/completions", content=body) for body in bodies]
        while not all(answer.done() for answer in answers):
            start = time.perf_counter()
            client.get("/health").raise_for_status()
            waits.append(1000 * (time.perf_counter() - start))
            time.sleep(0.02)
    for answer in answers:
        answer.result().raise_for_status()
    print(f"{len(bodies)} requests of {len(bodies[0]) / 1e6:.0f} MB at once; {len(waits)} calls of /health")
    p99 = statistics.quantiles(waits, n=100)[-1]
    print(f"median {statistics.median(waits):.1f} ms, p99 {p99:.0f} ms, worst {max(waits):.0f} ms")


if __name__ == "__main__":
    main(sys.argv[1])
