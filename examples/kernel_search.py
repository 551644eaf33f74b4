"""Best-first search over a running IPython kernel: every node is a branch, and expanding one forks the kernel.

The kernel deals cards at random and writes them to no file, so no replay could be sure of the same hand. A scripted
policy proposes cells until they are sorted. Needs a daemon with CRIU, and python3-ipykernel in the host's Python.
"""

import heapq
import sys

from trajcache import Branch, Client

START_KERNEL = """
python3 -m ipykernel_launcher -f /tmp/kernel.json >kernel.log 2>&1 &
until [ -s /tmp/kernel.json ]; do sleep 0.05; done
"""
# Sends its argument to the kernel as one cell, and prints the value of `cards` afterwards.
RUN_CELL = """
import sys
from jupyter_client import BlockingKernelClient

kernel = BlockingKernelClient(connection_file="/tmp/kernel.json")
kernel.load_connection_file()
reply = kernel.execute(sys.argv[1], user_expressions={"cards": "cards"}, reply=True, timeout=60)
print(reply["content"]["user_expressions"]["cards"]["data"]["text/plain"])
"""
DEAL = "import random; cards = random.choice([[3, 1, 2], [2, 3, 1]])"
PROPOSALS = ["cards[0], cards[1] = cards[1], cards[0]", "cards[1], cards[2] = cards[2], cards[1]"]


def run(branch: Branch, cell: str) -> list[int]:
    result = branch.exec(["python3", "-c", RUN_CELL, cell])
    if not result.ok:
        sys.exit(result.stderr.decode())
    return [int(card) for card in result.stdout.strip(b"[]\n").split(b",")]


def disorder(cards: list[int]) -> int:
    return sum(earlier > card for at, card in enumerate(cards) for earlier in cards[:at])


def search(root: Branch) -> list[str]:
    cards = run(root, DEAL)
    frontier, seen = [(disorder(cards), cards, [f"dealt {cards}"], root)], [cards]
    while frontier:
        left, _, route, node = heapq.heappop(frontier)
        if left == 0:
            return route
        # Each child has the parent's variables, and changes its own.
        for child, cell in zip(node.fork(len(PROPOSALS), lifetime=600), PROPOSALS, strict=True):
            if (cards := run(child, cell)) in seen:
                child.release()
            else:
                seen.append(cards)
                heapq.heappush(frontier, (disorder(cards), cards, [*route, f"{cell}  # {cards}"], child))
        node.release()
    sys.exit("no route sorts the cards")


def main() -> None:
    with Client() as client:
        # The lifetime releases the kernels that the search leaves behind.
        (root,) = client.branch(client.empty(), lifetime=600)
        root.sh(START_KERNEL, timeout=60)
        print(*search(root), sep="\n")


if __name__ == "__main__":
    main()
