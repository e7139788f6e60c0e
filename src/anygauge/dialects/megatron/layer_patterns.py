"""Megatron's lists with a 0 or a 1 for each layer."""

import ast

from anygauge.dialects.reading import Reading

MAX_LAYERS = 4096


def listed(reading: Reading, key: str, layers: int) -> list[int]:
    try:
        pattern = _pattern(ast.parse(str(reading[key]).strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pattern = []
    if len(pattern) < layers:
        reading.found.problems.append(
            f"{key} needs a number, or a 0 or 1 for each of the {layers} layers, such as [0]*3+[1]*58."
        )
    return pattern[:layers]


def _pattern(node: ast.expr) -> list[int]:
    """Megatron evaluates it as Python. Only lists, sums and repeats are read here."""
    match node:
        case ast.List(items):
            if all(isinstance(item, ast.Constant) and item.value in (0, 1) for item in items):
                return [int(ast.literal_eval(item)) for item in items]
        case ast.BinOp(left, ast.Add(), right):
            return (_pattern(left) + _pattern(right))[:MAX_LAYERS]
        case ast.BinOp(part, ast.Mult(), ast.Constant(int(times))) | ast.BinOp(
            ast.Constant(int(times)), ast.Mult(), part
        ):
            return (_pattern(part) * min(times, MAX_LAYERS))[:MAX_LAYERS]
    raise ValueError(node)
