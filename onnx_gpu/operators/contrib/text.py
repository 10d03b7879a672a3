"""The tokenizer that converted scikit-learn pipelines begin with. Only the CPU provider has it."""

from onnx.defs import OpSchema

from onnx_gpu.operators.contrib.definition import INT, STRINGS, Required, define

_STRING = OpSchema.AttrType.STRING

define(
    "Tokenizer",
    "X:string -> Y:string",
    {},
    {
        "mark": Required(INT),
        "mincharnum": Required(INT),
        "pad_value": Required(_STRING),
        "separators": STRINGS,
        "tokenexp": _STRING,
    },
)
