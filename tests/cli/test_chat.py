"""`trunkline chat`, against transformers' generate."""

import io
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig

from tests import tiny
from tests.runs import preference, sft
from trunkline import ILQLConfig, ILQLTrainer
from trunkline._util.notices import printable
from trunkline.cli.main import main
from trunkline.cli.scoring import Output
from trunkline.sampling.sampler import Sequence

TEXTS = [{"text": "Rain is wet."}, {"text": "Count: one two three"}]
SYSTEM = [{"role": "system", "content": "Be brief."}]


@pytest.fixture
def chat(monkeypatch, capsys):
    """Pipes bytes in, or types a list of lines and keys. Gives the standard output."""

    def run(model, given, *flags, code=0):
        stdin, keys = io.TextIOWrapper(io.BytesIO(given if isinstance(given, bytes) else b"")), iter(given)

        def type_next(_):
            if isinstance(key := next(keys, EOFError), str):
                return key
            raise key

        stdin.isatty = lambda: isinstance(given, list)
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr("builtins.input", type_next)
        capsys.readouterr()
        assert main(["chat", str(model), "--use_cpu", "--max_new_tokens", "8", "--greedy", *flags]) == code
        out, err = capsys.readouterr()
        return err if code else out

    return run


def saved(family="llama", template=tiny.CHATML, **overrides):
    (model := tiny.model(family, **overrides)).save_pretrained("model")
    tiny.tokenizer(template=template).save_pretrained("model")
    return model


def generated(model, prompt, most=8):
    tokenizer = tiny.tokenizer()
    text = (
        prompt
        if isinstance(prompt, str)
        else tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    )
    ids = torch.tensor([tokenizer.encode(text)])
    output = model.eval().generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=most
    )[0]
    return tokenizer.decode(output[0 if model.config.is_encoder_decoder else ids.shape[1] :], skip_special_tokens=True)


def user(text):
    return [{"role": "user", "content": text}]


def exchange(question, reply):
    return [*user(question), {"role": "assistant", "content": reply}]


def screen(*replies):
    return "".join(printable(reply) + "\n" for reply in replies)


@pytest.mark.parametrize("family", ["llama", "phimoe"])
def test_greedy_replies_follow_the_history_until_it_is_cleared(chat, family):
    model = saved(family)
    first, alone = generated(model, SYSTEM + user("Why?")), generated(model, SYSTEM + user("Où?"))
    second = generated(model, SYSTEM + exchange("Why?", first) + user("Où?"))
    assert second != alone
    given = "\ufeffWhy?\r\n\nOù?\n/clear\nOù?\n/exit\nNever read\n".encode()
    assert chat("model", given, "--system", "Be brief.") == screen(first, second, alone)


@pytest.mark.parametrize(
    ("family", "template", "flags"), [("llama", None, []), ("t5", None, []), ("llama", tiny.CHATML, ["--plain"])]
)
def test_plain_text_is_continued_line_by_line(chat, said, family, template, flags):
    model = saved(family, template)
    assert chat("model", b"Rain is\nCount:", *flags) == screen(generated(model, "Rain is"), generated(model, "Count:"))
    assert "continued as plain text" in said()
    assert "--system cannot be used" in chat("model", b"", "--system", "Be brief.", *flags, code=2)


def test_sampling_follows_the_seed_and_the_flags(chat, model_folder):
    def sampled(*flags):
        return chat(model_folder, b"Why?\n", "--greedy", "false", *flags)

    greedy = chat(model_folder, b"Why?\n")
    assert greedy != sampled() == sampled() != sampled("--seed", "1")
    assert sampled("--top_k", "1") == sampled("--temperature", "0") == greedy


def script(monkeypatch, *replies):
    """Makes the model write these, with None for Ctrl-C. Gives the prompts, and each piece shown with its time."""
    tokenizer, append, write, prompts, shown = tiny.tokenizer(), Sequence.append, Output._write, [], []
    tokens = [token for reply in replies for token in ([None] if reply is None else tokenizer.encode(reply))]

    def scripted(row, token, *more):
        if type(row) is not Sequence:  # and so not one of the sampler's own checks
            prompts.extend([tokenizer.decode(row.prompt)] * (not row.tokens))
            if (token := tokens.pop(0)) is None:
                raise KeyboardInterrupt
        append(row, token, *more)

    monkeypatch.setattr(Sequence, "append", scripted)
    monkeypatch.setattr(Output, "_write", lambda self, text: shown.append((text, len(tokens))) or write(self, text))
    return prompts, shown


@pytest.mark.parametrize("family", ["llama", "phimoe"])
def test_a_reply_comes_as_it_is_sampled_in_whole_characters_and_as_text(chat, monkeypatch, family):
    saved(family)
    _, shown = script(monkeypatch, "é😀\x1b\r<|end|>")
    assert chat("model", b"Why?\n", "--max_new_tokens", "20") == "é😀\\x1b\\r\n"
    assert shown == [("é", 7), ("😀", 3), ("\\x1b", 2), ("\\r", 1), ("\n", 0)]


def test_ctrl_c_stops_a_reply_and_mistakes_do_not_end_a_typed_chat(chat, model_folder, monkeypatch, said):
    prompts, _ = script(monkeypatch, "Be", None, "Ok<|end|>")
    assert chat(model_folder, ["Why?", KeyboardInterrupt, "/claer", "x" * 600, "/help", "Go on"]) == "Be\nOk\n"
    expected = exchange("Why?", "Be") + user("Go on")
    assert prompts[1] == tiny.tokenizer().apply_chat_template(expected, add_generation_prompt=True, tokenize=False)
    assert "Did you mean '/clear'" in said() and "context is 512" in said()


def test_the_oldest_exchanges_go_when_the_context_is_full(chat, said):
    model = saved(max_position_embeddings=150)
    first = generated(model, SYSTEM + user("a" * 30))
    second = generated(model, SYSTEM + exchange("a" * 30, first) + user("b"))
    third = generated(model, SYSTEM + exchange("b", second) + user("c" * 20))
    last = generated(model, SYSTEM + user("d" * 110), most=2)
    given = "\n".join(["a" * 30, "b", "c" * 20, "d" * 110]).encode()
    assert chat("model", given, "--system", "Be brief.") == screen(first, second, third, last)
    for message in ("oldest exchange is forgotten", "oldest 2 exchanges are", "at 2 tokens, by the end of the model's"):
        assert message in said()


def test_a_run_without_a_saved_model_answers_from_its_last_checkpoint(chat, model_folder, said):
    options = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "learning_rate": 0.1}
    trainer = sft(TEXTS, model_folder, arguments={"peft_config": LoraConfig()}, **options)
    trainer.train()
    expected = screen(generated(trainer.model, user("Why?")))
    assert chat("out", b"Why?") == expected != chat("out/checkpoint-1", b"Why?")
    assert "its latest checkpoint, checkpoint-2" in said()


def test_ilql_is_guided(chat, model_folder):
    config = ILQLConfig("out", max_steps=2, use_cpu=True, learning_rate=0.05, advantage_beta=30, top_k=1)
    trainer = ILQLTrainer(model_folder, config, [row | {"reward": reward} for reward, row in enumerate(TEXTS)])
    trainer.train()
    [guided] = trainer.generate([user("Why?")], max_new_tokens=8)
    assert chat("out", b"Why?") == screen(guided) != screen(generated(trainer.model, user("Why?")))


def test_what_cannot_chat_is_refused(chat, model_folder, capsys):
    preference("Reward", model=model_folder).save_model()
    assert "out is a reward model" in chat("out", b"Why?", code=2)
    assert "not UTF-8" in chat(model_folder, "Où?".encode("latin-1"), code=2)
    Path("empty").mkdir()
    assert "empty" in chat("empty", b"", code=2)
    assert main(["chat"]) == 2 and "trunkline chat MODEL" in capsys.readouterr().err


def test_the_model_may_come_last_and_a_newer_checkpoint_is_named(said, monkeypatch):
    (trainer := sft([{"text": "Rain is wet."}], save_strategy="steps")).train()
    trainer.save_model()
    for newer in (False, True):
        if newer:
            sft([{"text": "Rain is wet."}], save_strategy="steps", max_steps=2).train(True)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"")))
        assert main(["chat", "--use_cpu", "out"]) == 0
        assert ("out/checkpoint-2 is newer" in said()) == newer and said().count("is newer") == newer
