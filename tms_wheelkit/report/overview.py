"""The output of `show`: an overview of one wheel, and its text and Markdown forms."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import Any, Literal

from tms_wheelkit.report import render
from tms_wheelkit.report.model import json_header
from tms_wheelkit.report.render import Paint
from tms_wheelkit.report.text import counted, escape_control_characters, human_size, join_names

_MAX_FILES = 10
_MAX_EDGES = 120  # GitHub does not draw larger graphs legibly
_BAR_WIDTH = 24
_SOURCE_NOTES = {"driver": "the GPU driver", "user": "brought by the user", "missing": "NOT FOUND"}


@dataclass(frozen=True)
class LoadEdge:
    """One edge of the load graph: a library that a file names in DT_NEEDED, and where it comes from."""

    name: str
    source: Literal["wheel", "requirement", "system", "driver", "user", "missing"]
    file: str | None = None  # the installed path of the library
    provider: str | None = None  # the package that installs the library
    preloader: str | None = None  # for a missing library, what may load it first


@dataclass(frozen=True)
class GpuRow:
    """How well the wheel supports one GPU architecture."""

    gpu: str
    label: str  # the names under which such GPUs are sold
    support: str


@dataclass(frozen=True)
class FileSize:
    """The compressed and the unpacked size of one file in the wheel."""

    file: str
    size: int
    unpacked: int


@dataclass(frozen=True, kw_only=True)
class Overview:
    """Everything that `show` prints about a wheel."""

    path: str
    sha256: str
    size: int
    arch: str | None
    cuda: tuple[str, ...]
    requires: tuple[str, ...]
    roots: tuple[str, ...]  # the files at which the load graph starts
    needs: Mapping[str, tuple[LoadEdge, ...]]  # by installed path
    gpus: tuple[GpuRow, ...]
    files: tuple[FileSize, ...]  # largest first
    device_code: Mapping[str, int]  # unpacked bytes by GPU architecture
    savings: Mapping[str, int]  # about how many bytes repair would save, keyed by the flags to give it

    def to_dict(self) -> dict[str, Any]:
        """Return the overview as `--format json` prints it."""
        return json_header("show") | asdict(self)

    @property
    def headline(self) -> str:
        """The wheel's size, architecture and CUDA versions, in one line."""
        parts = [human_size(self.size)]
        if self.arch:
            parts.append(self.arch)
        if self.cuda:
            parts.append(f"CUDA {join_names(self.cuda)}")
        return ", ".join(parts)

    def edges_to_draw(self, file: str) -> list[LoadEdge]:
        """Return a file's edges without those to system libraries such as libc, which would crowd the graph."""
        return [edge for edge in self.needs.get(file, ()) if edge.source != "system"]

    def file_rows(self) -> list[FileSize]:
        """Return the sizes of the largest files, and one more row that adds up the rest."""
        rows = list(self.files[:_MAX_FILES])
        rest = self.files[_MAX_FILES:]
        if rest:
            size = sum(file.size for file in rest)
            unpacked = sum(file.unpacked for file in rest)
            rows.append(FileSize(counted(len(rest), "other file"), size, unpacked))
        return rows


def _describe_source(edge: LoadEdge) -> str:
    """Return a note on where an edge's library comes from. A library in the wheel gets an empty note."""
    if edge.preloader:
        return f"only after {edge.preloader} has loaded it"
    return edge.provider or _SOURCE_NOTES.get(edge.source, "")


def render_text(overview: Overview, paint: Paint) -> str:
    """Return the overview as text for the terminal."""
    files = overview.file_rows()
    largest_file = max((row.size for row in files), default=0)
    largest_code = max(overview.device_code.values(), default=0)
    sections = {
        "Requires": [escape_control_characters(requirement) for requirement in overview.requires],
        "Load graph (without the system's libraries)": list(_tree_lines(overview, paint)),
        "GPUs": [f"{row.gpu:7} {row.label:16} {row.support}" for row in overview.gpus],
        "Size by file (in the wheel, unpacked)": [
            f"{human_size(row.size):>10} {human_size(row.unpacked):>10}  "
            f"{_bar(row.size, largest_file)} {escape_control_characters(row.file)}"
            for row in files
        ],
        "Size by GPU architecture (unpacked)": [
            f"{human_size(size):>10}  {_bar(size, largest_code)} {name}"
            for name, size in overview.device_code.items()
        ],
        "What repair would save in the wheel (estimated)": [
            f"{human_size(size):>10}  {_bar(size, overview.size)} {flags}"
            for flags, size in overview.savings.items()
        ],
    }
    blocks = [f"{paint(escape_control_characters(overview.path), 'title')} ({overview.headline})"]
    for title, lines in sections.items():
        if lines:
            blocks.append("\n  ".join([paint(title, "title"), *lines]))
    return "\n\n".join(blocks)


def _bar(size: int, largest: int) -> str:
    """Return a bar that shows `size` as a share of `largest`, padded to a fixed width."""
    length = round(_BAR_WIDTH * size / (largest or 1))
    return ("█" * length).ljust(_BAR_WIDTH)


def _tree_lines(overview: Overview, paint: Paint) -> Iterator[str]:
    """Yield the load graph as a tree. A library's dependencies are drawn only where it first appears."""
    expanded: set[str] = set()
    for root in overview.roots:
        yield escape_control_characters(root)
        expanded.add(root)
        stack = _branches(overview, root, indent="")
        while stack:
            edge, indent, is_last = stack.pop()
            connector = "└── " if is_last else "├── "
            child_indent = indent + ("    " if is_last else "│   ")
            children = _branches(overview, edge.file or "", child_indent)
            note = _tree_note(edge, paint, is_repeat=bool(children) and edge.file in expanded)
            yield f"{indent}{connector}{escape_control_characters(edge.name)}{note}"
            if edge.file and edge.file not in expanded:
                expanded.add(edge.file)
                stack += children


def _branches(overview: Overview, file: str, indent: str) -> list[tuple[LoadEdge, str, bool]]:
    """Return `(edge, indent, is_last)` for each of a file's edges, in reverse order for use on a stack."""
    edges = reversed(overview.edges_to_draw(file))
    return [(edge, indent, number == 0) for number, edge in enumerate(edges)]


def _tree_note(edge: LoadEdge, paint: Paint, *, is_repeat: bool) -> str:
    """Return the note in brackets that follows a library's name in the tree, or an empty string."""
    notes = []
    if source := _describe_source(edge):
        notes.append(source)
    if is_repeat:
        notes.append("as above")
    if not notes:
        return ""
    is_fault = edge.source == "missing" and not edge.preloader
    return paint(f"  ({escape_control_characters(', '.join(notes))})", "error" if is_fault else "dim")


def render_markdown(overview: Overview) -> str:
    """Return the overview as Markdown."""
    requires = [[requirement] for requirement in overview.requires]
    gpus = [[row.gpu, row.label, row.support] for row in overview.gpus]
    files = [[row.file, human_size(row.size), human_size(row.unpacked)] for row in overview.file_rows()]
    device_code = [[name, human_size(size)] for name, size in overview.device_code.items()]
    savings = [[flags, human_size(size)] for flags, size in overview.savings.items()]
    parts = [
        f"## {render.escape_markdown(PurePath(overview.path).name)}",
        overview.headline,
        render.markdown_table(["Requires"], requires),
        _mermaid_graph(overview),
        render.markdown_table(["GPU", "Sold as", "Support"], gpus),
        render.markdown_table(["File", "In the wheel", "Unpacked"], files),
        render.markdown_table(["GPU code", "Unpacked"], device_code),
        render.markdown_table(["Repair with", "Saves about"], savings),
    ]
    return "\n\n".join(part for part in parts if part)


def _mermaid_graph(overview: Overview) -> str:
    """Return the load graph as a Mermaid flowchart, or an empty string if there is nothing to draw."""
    edges = [(file, edge) for file in overview.needs for edge in overview.edges_to_draw(file)]
    # If the graph must be cut short, the missing libraries matter most.
    drawn = sorted(edges, key=lambda pair: pair[1].source != "missing")[:_MAX_EDGES]

    labels = {root: [root] for root in overview.roots[:_MAX_EDGES] if not overview.edges_to_draw(root)}
    for file, _ in drawn:
        labels[file] = [file]
    for _, edge in drawn:
        labels[_node_key(edge)] = [edge.name, _describe_source(edge)]
    if not labels:
        return ""

    node_ids = {key: f"n{number}" for number, key in enumerate(labels)}
    lines = []
    for key, label_lines in labels.items():
        label = "<br>".join(_escape_for_mermaid(line) for line in label_lines if line)
        lines.append(f'{node_ids[key]}["{label}"]')
    for file, edge in drawn:
        arrow = "-.-x" if edge.source == "missing" else "-->"
        lines.append(f"{node_ids[file]} {arrow} {node_ids[_node_key(edge)]}")

    graph = "```mermaid\nflowchart LR\n  " + "\n  ".join(lines) + "\n```"
    if left_out := len(edges) - len(drawn):
        graph += f"\n\n{counted(left_out, 'more link is', 'more links are')} not drawn."
    return graph


def _node_key(edge: LoadEdge) -> str:
    """Return the key of the node that an edge points to: the library's path or, if it has none, `/name`."""
    return edge.file or f"/{edge.name}"


def _escape_for_mermaid(text: str) -> str:
    """Replace each character that could be Mermaid syntax with its numeric entity."""
    return re.sub(r"[^A-Za-z0-9_ ./+-]", lambda match: f"#{ord(match[0])};", escape_control_characters(text))
