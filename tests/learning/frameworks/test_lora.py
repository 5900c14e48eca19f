"""`examples/lora.py` on a tiny random language model, which is loaded from a folder."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import fedtypes as ft

peft = pytest.importorskip("peft", reason="needs the `lora` extra")
tokenizers, torch, transformers = map(pytest.importorskip, ("tokenizers", "torch", "transformers"))

EXAMPLE = Path(__file__).parents[3] / "examples" / "lora.py"
LINE = "to be or not that is the question"


def save_tiny_model(folder):
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(["?", *LINE.split()])}, "?")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=9, initializer_range=0.2, attention_dropout=0.1, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)


@pytest.mark.filterwarnings("error::fedtypes.FedtypesWarning")
def test_the_example_learns_and_saves_adapters_that_peft_loads(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_tiny_model("tiny")
    Path("play.txt").write_text("".join(f"SPEAKER {i % 5}:\n" + f"{LINE}\n" * 45 + "\n" for i in range(10)))
    with ft.LocalExecutor(backend="numpy"):
        scores = runpy.run_path(str(EXAMPLE))["main"]("play.txt", "tiny")
    assert "was converted to native kernels; its bfloat16 weights were widened" in capsys.readouterr().out
    assert scores["With LoRA"]["loss"] < 0.5 * scores["Pretrained"]["loss"]

    pretrained = transformers.AutoModelForCausalLM.from_pretrained("tiny", dtype=torch.float32)
    tokens = torch.tensor(np.arange(33)[None] % 8 + 1)  # Every example is this one.
    logits = peft.PeftModel.from_pretrained(pretrained, "adapters")(input_ids=tokens[:, :-1]).logits
    loss = torch.nn.functional.cross_entropy(logits[0], tokens[0, 1:])
    assert loss.item() == pytest.approx(scores["With LoRA"]["loss"], rel=1e-3)
