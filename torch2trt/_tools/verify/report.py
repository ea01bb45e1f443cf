"""What `torch2trt.verify` found, as plain data, a table and a page."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from html import escape
from typing import Any, Sequence

from ..._base.errors import tensor_text
from ..._numerics import Figures

_HEADINGS = ("call", "output", "", "max error", "mean error", "tolerance", "differ", "near-ties", "")
_FIGURES = range(3, 8)  # the columns that are set to the right
_MOST_CALLS, _MOST_FAULTS = 8, 8
_LOOSE, _FEW = 0.25, 16  # a share of an output's magnitude or of its values, and a count


@dataclass(frozen=True)
class Outcome:
    """One call."""

    label: str
    shapes: Sequence[tuple[int, ...]]
    outputs: Sequence[Figures] = ()
    problem: str = ""
    skipped: str = ""

    @property
    def differs(self) -> bool:
        return bool(self.problem) or not all(output.agrees for output in self.outputs)

    @property
    def agrees(self) -> bool:
        return not self.differs and any(output.compared for output in self.outputs)

    @property
    def title(self) -> str:
        return f"{self.label}: {', '.join('x'.join(map(str, shape)) or 'scalar' for shape in self.shapes)}"


@dataclass(eq=False, repr=False)
class Report:
    """What `verify` found. It is true if something was compared, and all of it agrees with eager.

    It prints as a table, with a row for each output of each call. `differ` counts the floats beyond their tolerance, or
    the labels or rows that are not eager's, and `near-ties` those of them that are excused. `tolerance` is that of the
    widest channel. In Jupyter it also has pictures of eager, the engine and their difference, in which red is wrong,
    amber a near-tie, and magenta NaN or an infinity.
    """

    _model: str
    _ran: str
    _place: str
    _precision: str | None
    _outcomes: Sequence[Outcome]
    _notes: list[str]
    _pictures: Sequence[str]  # as HTML

    def __post_init__(self) -> None:
        if loose := dict.fromkeys(y.name for call in self._outcomes for y in call.outputs if _is_loose(y)):
            self._notes.append(f"Rounding or ties leave so much of {', '.join(loose)} open that a fault could hide.")
        if self._ran == "evaluator":
            self._notes.append("The evaluator shows what the network means. Only a GPU shows what the engine does.")

    def __bool__(self) -> bool:
        return any(call.agrees for call in self._outcomes) and not any(call.differs for call in self._outcomes)

    def to_dict(self) -> dict[str, Any]:
        """Gives every figure, as plain data that `json.dumps` takes.

        Returns:
            A dict of `agrees`, `model`, `ran` (`"engine"` or `"evaluator"`), `on`, `precision`, `notes` and `calls`.
            Each call has its `label`, `shapes`, `agrees`, `problem`, `skipped`, and the figures of its `outputs`.
        """
        calls = [
            {
                "label": call.label,
                "shapes": list(map(list, call.shapes)),
                "agrees": call.agrees,
                "problem": call.problem,
                "skipped": call.skipped,
                "outputs": [{**asdict(y), "shape": list(y.shape), "agrees": y.agrees} for y in call.outputs],
            }
            for call in self._outcomes
        ]
        about = {"model": self._model, "ran": self._ran, "on": self._place, "precision": self._precision}
        return {"agrees": bool(self), **about, "calls": calls, "notes": list(self._notes)}

    def __repr__(self) -> str:
        rows = [list(map(_ascii, row)) for row in (_HEADINGS, *self._rows())]
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = [
            "  ".join((c.rjust if n in _FIGURES else c.ljust)(widths[n]) for n, c in enumerate(row)).rstrip()
            for row in rows
        ]
        parts = [_ascii(self._headline())], table, list(map(_ascii, self._remarks()))
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            style = ' style="color:#d62728;font-weight:bold"' if cells[-1] == "DIFFERS" else ""
            sides = ("right" if n in _FIGURES else "left" for n in range(len(cells)))
            aligned = (f'<{tag} style="text-align:{side}">{escape(c)}</{tag}>' for side, c in zip(sides, cells))
            return f"<tr{style}>{''.join(aligned)}</tr>"

        # The classes keep Jupyter from reading a name with dollar signs as mathematics.
        return "\n".join(
            [
                f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escape(self._headline())}</b></p>',
                f"<table><thead>{row('th', _HEADINGS)}</thead><tbody>",
                *(row("td", cells) for cells in self._rows()),
                "</tbody></table>",
                *(f"<p>{escape(remark)}</p>" for remark in self._remarks()),
                *self._pictures,
                "</div>",
            ]
        )

    def _headline(self) -> str:
        subject = f"The {self._precision + ' ' if self._precision else ''}engine for {self._model}"
        count, differing = (sum(getattr(call, key) for call in self._outcomes) for key in ("agrees", "differs"))
        ran = (
            f"It ran with {self._place}." if self._ran == "engine" else "Its network ran on the evaluator, on the CPU."
        )
        if differing:
            return f"{subject} DIFFERS from eager in {differing} of {_calls(len(self._outcomes))}. {ran}"
        if count:
            return f"{subject} agrees with eager in {_calls(count)}. {ran}"
        return f"{subject} is NOT VERIFIED: nothing was compared. Pass inputs for which the model gives results."

    def _shown(self) -> list[Outcome]:
        """Of many calls, those that differ come first."""
        many = len(self._outcomes) > _MOST_CALLS
        return sorted(self._outcomes, key=lambda call: many and not call.differs)[:_MOST_CALLS]

    def _rows(self) -> list[list[str]]:
        rows = []
        for call in self._shown():
            lines = [_cells(y) for y in call.outputs] or [[*[""] * 7, "DIFFERS" if call.differs else "skipped"]]
            rows += [["" if number else call.title, *cells] for number, cells in enumerate(lines)]
        return rows

    def _remarks(self) -> list[str]:
        remarks: dict[str, str] = {}  # the first for each output or reason
        for call in self._outcomes:
            if reason := call.problem or call.skipped:
                remarks.setdefault(reason, f"On {call.label}: {reason}")
            for output in call.outputs:
                if not output.agrees:
                    remarks.setdefault(output.name, f"On {call.label}: {_fault(output)}")
        hidden = len(self._outcomes) - len(self._shown())
        more = [f"The table leaves out {_calls(hidden)}, which to_dict() has."] if hidden else []
        return [*list(remarks.values())[:_MOST_FAULTS], *more, *self._notes]


def _is_loose(y: Figures) -> bool:
    is_wide = bool(y.tolerance and y.magnitude and y.tolerance > _LOOSE * y.magnitude)
    return is_wide or y.near_ties > max(_LOOSE * y.compared, _FEW)


def _fault(y: Figures) -> str:
    text = y.problem or (
        f"differs in {y.differing - y.near_ties:,} of {max(y.compared, y.differing):,} {y.unit} "
        f"that {'near-ties do' if y.tolerance is None else 'rounding does'} not explain"
    )
    text += f", with NaN or an infinity in {y.non_finite:,}" if y.non_finite else ""
    where = y.location and f"It is computed in {y.location}."
    return " ".join(filter(None, (f"{y.name} {text}.", y.detail, where)))


def _cells(y: Figures) -> list[str]:
    errors = ["" if x is None else f"{x:.2g}" for x in (y.max_error, y.mean_error, y.tolerance)]
    counts = ["", ""] if y.problem else [f"{y.differing:,}{' rows' * (y.unit == 'rows')}", f"{y.near_ties:,}"]
    verdict = "DIFFERS" if not y.agrees else "ok" if y.compared else "nothing to compare"
    return [y.name, tensor_text(y.dtype, y.shape), *errors, *counts, verdict]


def _calls(count: int) -> str:
    return f"{count} call{'s' * (count != 1)}"


def _ascii(text: str) -> str:
    """On one line, with escapes for what a plain terminal cannot print."""
    return "".join(c if " " <= c <= "~" else ascii(c)[1:-1] for c in " ".join(text.split()))
