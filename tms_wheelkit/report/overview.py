"""What `show` tells of a wheel, and its text and Markdown forms."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import Any, Literal

from tms_wheelkit.report import render
from tms_wheelkit.report.model import REPORT_FORMAT
from tms_wheelkit.report.render import Paint
from tms_wheelkit.report.words import counted, human_size, one_line, some
from tms_wheelkit.version import __version__

_MOST_FILES = 10
_MOST_EDGES = 120  # GitHub stops drawing larger graphs legibly
_BAR = 24


@dataclass(frozen=True)
class Edge:
    """One DT_NEEDED. `source` is where the library comes from."""

    name: str
    source: Literal["wheel", "requirement", "system", "driver", "user", "missing"]
    file: str | None = None
    provider: str | None = None
    preloader: str | None = None  # for a missing one: what may load it first


@dataclass(frozen=True)
class GpuRow:
    gpu: str
    label: str
    support: str


@dataclass(frozen=True)
class FileSize:
    file: str
    size: int
    unpacked: int


@dataclass(frozen=True, kw_only=True)
class Overview:
    path: str
    sha256: str
    size: int
    arch: str | None
    cuda: tuple[str, ...]
    requires: tuple[str, ...]
    roots: tuple[str, ...]
    needs: Mapping[str, tuple[Edge, ...]]  # by installed path
    gpus: tuple[GpuRow, ...]
    files: tuple[FileSize, ...]  # largest first
    device_code: Mapping[str, int]  # unpacked bytes by GPU architecture
    savings: Mapping[str, int]  # about how many bytes of the wheel repair would save, by its flags

    def to_dict(self) -> dict[str, Any]:
        return {"format": REPORT_FORMAT, "tool_version": __version__, "command": "show", **asdict(self)}

    @property
    def headline(self) -> str:
        cuda = f"CUDA {some(self.cuda)}" if self.cuda else None
        return ", ".join(filter(None, [human_size(self.size), self.arch, cuda]))

    def drawn(self, file: str) -> list[Edge]:
        """libc and its kin are on every machine and would crowd out the rest."""
        return [edge for edge in self.needs.get(file, ()) if edge.source != "system"]

    def file_rows(self) -> list[FileSize]:
        shown, rest = list(self.files[:_MOST_FILES]), self.files[_MOST_FILES:]
        others = FileSize(
            counted(len(rest), "other file"), sum(f.size for f in rest), sum(f.unpacked for f in rest)
        )
        return [*shown, others] if rest else shown


def _origin(edge: Edge) -> str:
    notes = {"driver": "the GPU driver", "user": "brought by the user", "missing": "NOT FOUND"}
    if edge.preloader:
        return f"only after {edge.preloader} has loaded it"
    return edge.provider or notes.get(edge.source, "")


def render_text(overview: Overview, paint: Paint) -> str:
    largest = max((row.size for row in overview.file_rows()), default=0)
    sections = {
        "Requires": list(map(one_line, overview.requires)),
        "Load graph (without the system's libraries)": list(_tree(overview, paint)),
        "GPUs": [f"{row.gpu:7} {row.label:16} {row.support}" for row in overview.gpus],
        "Size by file (in the wheel, unpacked)": [
            f"{human_size(row.size):>10} {human_size(row.unpacked):>10}  {_bar(row.size, largest)} {one_line(row.file)}"
            for row in overview.file_rows()
        ],
        "Size by GPU architecture (unpacked)": [
            f"{human_size(size):>10}  {_bar(size, max(overview.device_code.values()))} {name}"
            for name, size in overview.device_code.items()
        ],
        "What repair would save in the wheel (estimated)": [
            f"{human_size(size):>10}  {_bar(size, overview.size)} {flags}"
            for flags, size in overview.savings.items()
        ],
    }
    blocks = [f"{paint(one_line(overview.path), 'title')} ({overview.headline})"]
    blocks += ["\n  ".join([paint(title, "title"), *lines]) for title, lines in sections.items() if lines]
    return "\n\n".join(blocks)


def _bar(size: int, largest: int) -> str:
    return f"{'█' * round(_BAR * size / (largest or 1)):{_BAR}}"


def _tree(overview: Overview, paint: Paint) -> Iterator[str]:
    """Each library's own needs are drawn once."""
    expanded: set[str] = set()
    for root in overview.roots:
        yield one_line(root)
        expanded.add(root)
        pending = _branches(overview, root, "")
        while pending:
            edge, indent, is_last = pending.pop()
            below = _branches(overview, edge.file or "", indent + ("    " if is_last else "│   "))
            notes = [_origin(edge), "as above" if below and edge.file in expanded else ""]
            note = ", ".join(filter(None, notes))
            note = note and paint(
                f"  ({one_line(note)})", "error" if edge.source == "missing" and not edge.preloader else "dim"
            )
            yield f"{indent}{'└── ' if is_last else '├── '}{one_line(edge.name)}{note}"
            if edge.file and edge.file not in expanded:
                expanded.add(edge.file)
                pending += below


def _branches(overview: Overview, file: str, indent: str) -> list[tuple[Edge, str, bool]]:
    """Last first, for a stack."""
    return [(edge, indent, at == 0) for at, edge in enumerate(reversed(overview.drawn(file)))]


def render_markdown(overview: Overview) -> str:
    parts = [
        f"## {render.escape(PurePath(overview.path).name)}",
        overview.headline,
        render.table(["Requires"], [[requirement] for requirement in overview.requires]),
        _mermaid(overview),
        render.table(
            ["GPU", "Sold as", "Support"], [[row.gpu, row.label, row.support] for row in overview.gpus]
        ),
        render.table(
            ["File", "In the wheel", "Unpacked"],
            [[row.file, human_size(row.size), human_size(row.unpacked)] for row in overview.file_rows()],
        ),
        render.table(
            ["GPU code", "Unpacked"], [[name, human_size(n)] for name, n in overview.device_code.items()]
        ),
        render.table(
            ["Repair with", "Saves about"], [[flags, human_size(n)] for flags, n in overview.savings.items()]
        ),
    ]
    return "\n\n".join(filter(None, parts))


def _mermaid(overview: Overview) -> str:
    edges = [(file, edge) for file in overview.needs for edge in overview.drawn(file)]
    kept = sorted(edges, key=lambda pair: pair[1].source != "missing")[:_MOST_EDGES]
    labels = {root: [root] for root in overview.roots[:_MOST_EDGES] if not overview.drawn(root)}
    labels |= {file: [file] for file, _ in kept}
    labels |= {edge.file or f"/{edge.name}": [edge.name, _origin(edge)] for _, edge in kept}
    if not labels:
        return ""
    node = {key: f"n{number}" for number, key in enumerate(labels)}
    lines = [
        f'{node[key]}["{"<br>".join(map(_entities, filter(None, text)))}"]' for key, text in labels.items()
    ]
    for file, edge in kept:
        lines.append(
            f"{node[file]} {'-.-x' if edge.source == 'missing' else '-->'} {node[edge.file or f'/{edge.name}']}"
        )
    graph = "```mermaid\nflowchart LR\n  " + "\n  ".join(lines) + "\n```"
    if left_out := len(edges) - len(kept):
        graph += f"\n\n{counted(left_out, 'more link is', 'more links are')} not drawn."
    return graph


def _entities(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_ ./+-]", lambda match: f"#{ord(match[0])};", one_line(text))
