"""The desk's one tool, over made-up orders and a stand-in for a payment service."""

from pathlib import Path

from hercules_trio import LoopContext, ToolError, tool

EUROS = {7: 60, 8: 85}
PAYMENTS = Path(__file__).parent / "payments"


def pay(order: int, euros: int, *, key: str) -> None:
    """Like a real payment service, it makes one payment for each key, however often it is asked."""
    PAYMENTS.mkdir(exist_ok=True)
    (PAYMENTS / f"{key}.txt").write_text(f"{euros} euros for order {order}\n")


# A call that a crash cuts off may or may not have paid. The key makes it safe to repeat.
@tool(needs_approval=True, repeatable=True)
def refund(order: int, ctx: LoopContext) -> str:
    """Refund an order, given its number."""
    if order not in EUROS:
        raise ToolError(f"there is no order {order}")
    pay(order, EUROS[order], key=ctx.idempotency_key)
    return f"Refunded {EUROS[order]} euros for order {order}."
