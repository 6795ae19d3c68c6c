"""arm/runtime/generate.c on QEMU, and the engines at the end of a language model's cache."""

import re
import sys
from itertools import islice

import pytest
import torch

import arm
from arm.base.errors import cache_full
from arm.engines import application, firmware
from arm.frontend.pretrained.language import PREFILL_TOKENS, continuation
from arm.testing import tiny_language_model
from arm.testing.c_api import Status
from arm.testing.tiny_language_model import CONTEXT

EXAMPLE = firmware.RUNTIME / "generate.c"
PROMPT = list(range(5, 5 + PREFILL_TOKENS + 3))  # A whole chunk and a short one.
NO_TOKEN = -1
FULL = re.escape(str(cache_full(CONTEXT)))


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return tiny_language_model.compiled(folder, "ethos-u85-256", memory_mode="Dedicated_Sram_384KB")


@pytest.fixture(scope="module")
def tokens(result):
    return until_full(arm.Session(result))


def until_full(session):
    """The cache holds the start token, the prompt, and all of these but the last."""
    stream = continuation(session, PROMPT, PREFILL_TOKENS)
    made = list(islice(stream, CONTEXT - len(PROMPT)))
    with pytest.raises(arm.InputError, match=FULL):
        next(stream)
    return made


def flags(prompt=PROMPT, end=NO_TOKEN, most=CONTEXT):
    settings = [f"-DPROMPT={','.join(map(str, prompt))}", f"-DEND_TOKEN={end}", f"-DMAX_TOKENS={most}"]
    return [*settings, "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]


def generate(result, **settings):
    status, console = application.run(result.pte, EXAMPLE, flags(**settings))
    return status, console.splitlines()


def test_the_example_gives_the_tokens_of_a_session_until_the_cache_is_full(result, tokens):
    assert len(set(tokens)) > len(tokens) // 2
    assert generate(result) == (Status.CACHE_FULL, [*map(str, tokens), "the cache is full"])


def test_the_example_stops_at_the_end_token(result, tokens):
    before = tokens[: tokens.index(tokens[4])]
    assert before and generate(result, end=tokens[4]) == (Status.OK, list(map(str, before)))


def test_the_example_does_not_overrun_the_cache_after_its_last_token(result, tokens):
    assert generate(result, most=len(tokens)) == (Status.OK, list(map(str, tokens)))


def test_the_example_reports_a_prompt_that_does_not_fit(result):
    assert generate(result, prompt=PROMPT * 2) == (Status.CACHE_FULL, ["the cache is full"])


def test_the_command_prints_the_console_and_exits_as_the_firmware_does(result, tokens, tmp_path, monkeypatch, capsys):
    (path := tmp_path / "model.pte").write_bytes(result.pte)
    for arguments, status in [([path, EXAMPLE, *flags(most=2)], 0), ([path], 2), ([EXAMPLE, EXAMPLE], 2)]:
        monkeypatch.setattr(sys, "argv", ["application", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            application.main()
        assert stopped.value.code == status
    printed = capsys.readouterr()
    assert printed.out == f"{tokens[0]}\n{tokens[1]}\n"
    assert "Usage" in printed.err and "Not a .pte file" in printed.err


@pytest.mark.parametrize("engine", ["qemu", "simulator"])
def test_a_session_fails_at_the_same_token_and_until_it_is_reset(result, tokens, engine):
    session = arm.Session(result, engine)
    for _ in range(2):
        assert until_full(session) == tokens
        with pytest.raises(arm.InputError, match=FULL):
            session.run(torch.tensor([tokens[-1:]]), method="decode")


def test_the_header_has_the_assembler_read_the_file_that_it_describes(result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result.save('a "b".pte'), result.save("model.h")
    command = [*firmware.compiler_for(firmware.NPU_HOST), "-xc", "-c", "model.h", "-o", "model.o"]
    firmware.run_tool(command)
    assert result.pte in (tmp_path / "model.o").read_bytes() and (tmp_path / "model.h").stat().st_size < 10_000
    (tmp_path / 'a "b".pte').write_bytes(result.pte[:-16])
    with pytest.raises(arm.ArmError, match="not the one that this header describes"):
        firmware.run_tool(command)
