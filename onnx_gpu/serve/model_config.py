"""Reads Triton's `config.pbtxt`."""

import difflib
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from onnx_gpu.errors import InvalidArgument

_IGNORED_SECTIONS = (
    "output batch_input batch_output optimization instance_group cc_model_filenames metric_tags parameters "
    "model_operations model_transaction_policy model_repository_agents response_cache model_metrics"
)
_REFUSED_SECTIONS = "sequence_batching ensemble_scheduling"  # ignoring these would give wrong answers
# protobuf cannot skip `name [{...}]` unless it knows the name, so the ways to Triton's inner lists are declared.
_INNER_SECTIONS = (
    "execution_accelerators gpu_execution_accelerator cpu_execution_accelerator parameters cuda graph_spec input "
    "inputs rate_limiter resources secondary_devices agents metric_control control_input control state step"
)
# Each message's fields, as "type name", where a type in brackets is repeated.
_SCHEMA = {
    "Config": [
        *("string name", "string platform", "string backend", "string runtime", "string default_model_filename"),
        *("int32 max_batch_size", "Batching dynamic_batching", "Versions version_policy"),
        *("[Tensor] input", "[WarmUp] model_warmup"),
        *(f"[Skipped] {name}" for name in f"{_IGNORED_SECTIONS} {_REFUSED_SECTIONS}".split()),
    ],
    "Batching": [
        *("uint64 max_queue_delay_microseconds", "[int32] preferred_batch_size", "bool preserve_ordering"),
        *("uint64 priority_levels", "uint64 default_priority_level"),
        *("[Skipped] default_queue_policy", "[Skipped] priority_queue_policy"),
    ],
    "Versions": ["Latest latest", "Skipped all", "Specific specific"],
    "Latest": ["uint32 num_versions"],
    "Specific": ["[int64] versions"],
    "Tensor": ["string name", "[int64] dims"],
    "WarmUp": ["[WarmUpInput] inputs"],
    "WarmUpInput": ["string key", "Tensor value"],
    "Skipped": [f"[Skipped] {name}" for name in _INNER_SECTIONS.split()],
}
_PARTLY_READ = "Tensor", "WarmUp", "Skipped"  # any other field in these is skipped

DeclaredShapes: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]  # inputs' `dims`, which leave out the batch axis


@dataclass(frozen=True)
class ModelConfig:
    max_batch_size: int = 0  # 0 where the first axis is no batch
    batches: bool = False
    max_queue_delay_microseconds: int = 0
    filename: str = "model.onnx"
    latest_versions: int | None = 1  # None for all
    specific_versions: tuple[int, ...] = ()
    ignored_fields: tuple[str, ...] = ()
    shapes: tuple[DeclaredShapes, ...] = ()  # to warm up on: those of `input`, then of each `model_warmup`

    def choose_versions(self, present: Collection[int]) -> list[int]:
        if missing := set(self.specific_versions) - set(present):
            raise InvalidArgument(f"version_policy asks for version {min(missing)}, which has no folder")
        return sorted(set(self.specific_versions)) or sorted(present)[-(self.latest_versions or 0) :]


def read_config(path: Path, model_name: str) -> ModelConfig:
    try:
        text = path.read_text(encoding="utf-8-sig")
        # Leniently, to skip the insides of what is ignored. A misspelt name anywhere else is caught next.
        parsed = text_format.Parse(text, _config_class()(), allow_unknown_field=True)
        for section, name in _field_names(text):
            _check_known(section, name)
        return _interpret(parsed, model_name)
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{path}: it is not UTF-8 text; save it as that") from error
    except (text_format.ParseError, ValueError, OSError, RecursionError) as error:
        raise InvalidArgument(f"{path}: {error}") from error


def _interpret(parsed: Any, model_name: str) -> ModelConfig:
    given = [field.name for field, _ in parsed.ListFields()]
    if refused := [name for name in given if name in _REFUSED_SECTIONS.split()]:
        raise ValueError(f"{refused[0]} is not supported")
    if parsed.name not in ("", model_name):
        raise ValueError(f"the name {parsed.name!r} differs from the folder's, {model_name!r}")
    if parsed.platform not in ("", "onnxruntime_onnx") or parsed.backend not in ("", "onnxruntime"):
        raise ValueError(f"only ONNX models can be served, and this is for {parsed.backend or parsed.platform!r}")
    if parsed.max_batch_size < 0:
        raise ValueError(f"max_batch_size must be 0 or more, not {parsed.max_batch_size}")
    if "dynamic_batching" in given and not parsed.max_batch_size:
        raise ValueError("dynamic_batching needs a max_batch_size of 1 or more")
    filename = parsed.default_model_filename or ModelConfig.filename
    if Path(filename).name != filename or filename == "..":
        raise ValueError(f"default_model_filename must be a file's name without a folder, not {filename!r}")

    policy = parsed.version_policy
    if len(policy.ListFields()) > 1:
        raise ValueError("version_policy takes only one of latest, all and specific")
    if policy.ListFields() and not (policy.HasField("all") or policy.latest.num_versions or policy.specific.versions):
        raise ValueError("version_policy chooses no version")
    batching = [f"dynamic_batching.{field.name}" for field, _ in parsed.dynamic_batching.ListFields()]
    usual = {tensor.name: tuple(tensor.dims) for tensor in parsed.input}
    shapes = [
        usual,
        *(usual | {each.key: tuple(each.value.dims) for each in run.inputs} for run in parsed.model_warmup),
    ]
    return ModelConfig(
        parsed.max_batch_size,
        "dynamic_batching" in given,
        parsed.dynamic_batching.max_queue_delay_microseconds,
        filename,
        None if policy.HasField("all") else policy.latest.num_versions or 1,
        tuple(policy.specific.versions),
        (
            *(name for name in given if name in ("runtime", *_IGNORED_SECTIONS.split())),
            *(name for name in batching if not name.endswith(".max_queue_delay_microseconds")),
        ),
        tuple(dict.fromkeys(tuple(each.items()) for each in shapes if each)),
    )


def _field_names(text: str) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each field of a text that has parsed, with the names of the sections around it."""
    tokens = text_format.Tokenizer(text.split("\n"))
    sections: list[str] = []
    name = previous = ""
    while not tokens.AtEnd():
        token = tokens.token
        if token in (":", "[", "{", "<") and previous.isidentifier():
            name = previous
            yield tuple(sections), name
        if token in ("{", "<"):
            sections.append(name)
        elif token in ("}", ">"):
            name = sections.pop()  # for the next item of a list
        previous = token
        tokens.NextToken()


def _check_known(sections: tuple[str, ...], name: str) -> None:
    message = _config_class().DESCRIPTOR
    for section in sections:
        message = message.fields_by_name[section].message_type
        if message.name in _PARTLY_READ:
            return
    if name not in message.fields_by_name:
        nearest = difflib.get_close_matches(name.lower(), list(message.fields_by_name), 1)
        advice = f"; did you mean {nearest[0]}?" if nearest else ""
        raise ValueError(f"{sections[-1] if sections else 'the top level'} has no field {name!r}{advice}")


@functools.cache
def _config_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="config.proto", syntax="proto2")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in enumerate(fields, 1):
            spelling, name = declaration.split()
            kind, label = spelling.strip("[]"), "LABEL_REPEATED" if spelling.startswith("[") else "LABEL_OPTIONAL"
            field_type: dict[str, Any] = (
                {"type": "TYPE_MESSAGE", "type_name": f".{kind}"}
                if kind in _SCHEMA
                else {"type": f"TYPE_{kind.upper()}"}
            )
            message.field.add(name=name, number=number, label=label, **field_type)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Config"))
