"""Times `prepare`, with no options, on generated Telegram exports of two sizes. docs/performance.md has the method.

python benchmarks/exports.py [SMALL LARGE]
"""

import json
import random
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from preparing import time_prepare

from megaplato.ingest.chitchat import read_chitchat


def write_export(path: Path, sentences: list[str], count: int) -> None:
    """Writes a group chat as one indented object. A tenth of its messages are quotes; one in 50 follows a silence."""
    draw = random.Random(0)
    seconds = 1_500_000_000
    with path.open("w", encoding="utf-8") as file:
        file.write('{\n "name": "Club",\n "type": "private_group",\n "id": 7,\n "messages": [\n')
        for number in range(1, count + 1):
            seconds += 30_000 if draw.random() < 0.02 else draw.randrange(60)
            author = draw.randrange(20)
            text = draw.choice(sentences)
            message = {
                "id": number,
                "type": "message",
                "date": f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}",
                "date_unixtime": str(seconds),
                "from": f"Member {author}",
                "from_id": f"user{author}",
                "text": text,
                "text_entities": [{"type": "plain", "text": text}],
            }
            if number > 5 and draw.random() < 0.1:
                message["reply_to_message_id"] = number - draw.randint(1, 5)
            file.write(json.dumps(message, ensure_ascii=False, indent=1) + (",\n" if number < count else "\n"))
        file.write(" ]\n}\n")


def main(small: str = "100000", large: str = "1000000") -> None:
    sentences = [message.text for message in read_chitchat() if len(message.text) <= 200]
    times = []
    with tempfile.TemporaryDirectory() as folder:
        for count in int(small), int(large):
            export = Path(folder, "result.json")
            write_export(export, sentences, count)
            seconds, memory = time_prepare(export, "--out", Path(folder, "corpus"))
            times.append(seconds)
            size = export.stat().st_size / 2**20
            print(f"{count:,} messages in {size:.0f} MB: {seconds:.1f} s, with a peak of {memory:.2f} GB")
    print(f"prepare takes {times[1] / times[0]:.1f} times as long for {int(large) / int(small):g} times the messages")


if __name__ == "__main__":
    main(*sys.argv[1:])
