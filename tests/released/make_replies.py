"""Write one stored endpoint reply. Run it once with a release, and never over an earlier one's folder.

PYTHONPATH=tests python tests/released/make_replies.py tests/released/244375e

A reply is kept under its server's address, so `address.txt` records that.
"""

import sys
from pathlib import Path

from servers import completion, mock_server

import vestige as vg

PROMPT = "Which city lies on the Seine?"
REPLY = "Paris, « la Ville Lumière »."
REASONING = "The Seine flows through France."


def main():
    folder = Path(sys.argv[1]) / "replies"
    with mock_server(lambda _: completion(REPLY, reasoning=REASONING)) as (url, _):
        vg.Endpoint(url, "judge", store=folder).complete([PROMPT])
    (folder / "address.txt").write_text(url, encoding="utf-8")


if __name__ == "__main__":
    main()
