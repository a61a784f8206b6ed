"""Tests that each way of storing chats gives the right text and loss, or a clear error."""

import gzip
import json

import pytest

from batchwire_server.formats.documents import record_reader, token_cache
from support.chats import as_lines, chat, chats_config, marked_texts, numbered_chats
from support.in_process import format_of, opened
from support.refusals import refused
from support.writers import write, write_parquet

HI = "<s>user:hi</s><s>assistant:«yö</s>»"
CALL = {"name": "add", "arguments": {"a": 1}}
TOOL = {"name": "add", "parameters": {}}
WITH_TOOLS = (
    f"tools {json.dumps([{'type': 'function', 'function': TOOL}])}\n<s>user:hi</s><s>assistant:"
    f"«{json.dumps(CALL)}</s>»<s>tool:2</s><s>assistant:«yö</s>»"
)
USER, ANSWER = chat("hi", "yö")


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


def parts(text, key="text"):
    return [{"type": "text", key: text[:1]}, {"type": "text", key: text[1:]}]


LAYOUTS = {
    "messages": ({"messages": [USER, ANSWER], "id": 7}, HI),
    "bare list": ([USER, ANSWER], HI),
    "other case": ({"Messages": [{"Role": "User", "Content": "hi"}, ANSWER]}, HI),
    "as JSON text": ({"messages": json.dumps([USER, ANSWER])}, HI),
    "typed parts": ({"messages": chat(parts("hi"), parts("yö", "value"))}, HI),
    "nulls": ({"messages": [USER, ANSWER | {"tool_calls": None}], "tools": None}, HI),
    "ShareGPT": (
        {"conversations": sharegpt(("human", "hi"), ("gpt", "yö")), "system": "be"},
        "<s>system:be</s>" + HI,
    ),
    "Alpaca": ({"instruction": "hi", "input": "", "output": "yö"}, HI),
    "Alpaca in full": (
        {"instruction": "a", "input": "b", "output": "c", "history": [["hi", "yö"]]},
        HI + "<s>user:a\nb</s><s>assistant:«c</s>»",
    ),
    "completion": (
        {"prompt": chat("a", "b", "hi"), "completion": [ANSWER]},
        "<s>user:a</s><s>assistant:b</s>" + HI,
    ),
    "plain completion": ({"prompt": "The sky", "completion": " is"}, "The sky« is</s>»"),
    "weights": (
        {"messages": [USER, ANSWER | {"weight": 0}, USER | {"loss_weight": 0.0}, ANSWER]},
        "<s>user:hi</s><s>assistant:yö</s>" + HI,
    ),
    "reasoning": (
        {"messages": [USER, ANSWER | {"thinking": "hm "}]},
        "<s>user:hi</s><s>assistant:«hm yö</s>»",
    ),
    "tools": (
        {
            "messages": [
                USER,
                {
                    "role": "assistant",
                    "content": None,
                    "tool_calls": [{"type": "function", "function": CALL}],
                },
                {"role": "tool", "content": "2"},
                ANSWER,
            ],
            "tools": [{"type": "function", "function": TOOL}],
        },
        WITH_TOOLS,
    ),
    "functions": (
        {
            "messages": [
                USER,
                {"role": "assistant", "function_call": CALL | {"arguments": '{"a":1}'}},
                {"role": "function", "content": "2"},
                ANSWER,
            ],
            "functions": [TOOL],
        },
        WITH_TOOLS,
    ),
    "ShareGPT's tools": (
        {
            "conversations": sharegpt(
                ("human", "hi"),
                ("function_call", json.dumps(CALL)),
                ("observation", "2"),
                ("gpt", "yö"),
            ),
            "tools": json.dumps([TOOL]),
        },
        WITH_TOOLS,
    ),
}
NO = {"role": "assistant", "content": "no"}
PAIRS = {
    "prompt": {"prompt": [USER], "chosen": [ANSWER], "rejected": [NO]},
    "text prompt": {"prompt": "hi", "chosen": [ANSWER], "rejected": [NO]},
    "whole chats": {
        "prompt": "hi",
        "chosen": [USER, ANSWER],
        "rejected": [USER, NO],
        "messages": [USER, ANSWER],
    },
    "ShareGPT": {
        "conversations": sharegpt(("human", "hi")),
        "chosen": {"from": "gpt", "value": "yö"},
        "rejected": {"from": "gpt", "value": "no"},
    },
    "Alpaca": {"instruction": "hi", "chosen": "yö", "rejected": "no"},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_is_found_and_learns_the_assistants_turns(tmp_path, name):
    record, expected = LAYOUTS[name]
    config = chats_config(tmp_path, [record] * 2)
    assert format_of(config) == "chats"
    assert marked_texts(opened(config)["train"]) == [expected] * 2


@pytest.mark.parametrize("name", PAIRS)
def test_each_layout_of_pairs_has_both_sides(tmp_path, name):
    source = opened(chats_config(tmp_path, [PAIRS[name]] * 2))["train"]
    assert marked_texts(source, "chosen_") == [HI] * 2
    assert marked_texts(source, "rejected_") == [HI.replace("yö", "no")] * 2


def test_pairs_of_plain_text_may_leave_their_prompt_unstated(tmp_path):
    source = opened(chats_config(tmp_path, [{"chosen": "Q\nA: yes", "rejected": "Q\nA: no"}]))
    assert marked_texts(source["train"], "rejected_") == ["Q\nA:« no</s>»"]


def test_columns_names_other_fields(tmp_path):
    record = {"Question": "hi", "answer": "yö"}
    assert 'columns = { instruction = "question"' in refused(
        chats_config(tmp_path, [record], format="chats")
    )
    config = chats_config(
        tmp_path, [record], columns={"instruction": "question", "output": "answer"}
    )
    assert marked_texts(opened(config)["train"]) == [HI]


RECORDS = numbered_chats(40)
LINES = as_lines(RECORDS)
FILES = {
    "BOM, CRLF and blank lines": ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n")),
    "gzip": ("a.jsonl.gz", gzip.compress(LINES.encode())),
    "array": ("a.json", "\ufeff\n" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n")),
    "array with NaN": ("a.json", json.dumps([each | {"x": float("nan")} for each in RECORDS])),
    "array named .jsonl": ("a.jsonl", json.dumps(RECORDS, indent=1)),
    "array on one line": ("real_estate_tokens.jsonl", json.dumps(RECORDS)),
    "lines named .json": ("real_estate_tokens.json", LINES),
    "bare lists named .json": ("a.json", as_lines(each["messages"] for each in RECORDS)),
}


@pytest.mark.parametrize("name", [*FILES, "Parquet", "CSV"])
def test_each_kind_of_file_gives_the_same_chats(tmp_path, monkeypatch, name):
    expected = marked_texts(opened(chats_config(tmp_path / "clean", RECORDS))["train"])
    monkeypatch.setattr(record_reader, "BATCH_BYTES", 300)
    monkeypatch.setattr(token_cache, "PIECE_BYTES", 900)
    if name == "Parquet":
        write_parquet(tmp_path / "data/a.parquet", {"messages": [r["messages"] for r in RECORDS]})
        config = chats_config(tmp_path, None)
    elif name == "CSV":
        rows = (",".join(m["content"] for m in each["messages"]) + "\n" for each in RECORDS)
        config = chats_config(
            tmp_path, "Instruction,Output\n" + "".join(rows), "a.csv", format="chats"
        )
    else:
        config = chats_config(tmp_path, FILES[name][1], FILES[name][0])
    assert marked_texts(opened(config)["train"]) == expected


@pytest.mark.slow
def test_helper_processes_give_the_same_tokens_and_errors(tmp_path, monkeypatch):
    expected = marked_texts(opened(chats_config(tmp_path / "alone", RECORDS))["train"])
    monkeypatch.setattr(token_cache, "_WORTH_HELPERS", 0)
    monkeypatch.setattr(record_reader, "BATCH_BYTES", 300)
    monkeypatch.setattr(token_cache, "PIECE_BYTES", 900)
    assert marked_texts(opened(chats_config(tmp_path / "helped", RECORDS))["train"]) == expected
    assert "line 41: it has no turn" in refused(chats_config(tmp_path / "bad", [*RECORDS, [USER]]))


def test_splits_come_from_file_names_and_from_a_column(tmp_path):
    write(tmp_path / "a/data/test.json", json.dumps(RECORDS[:3]))
    write(tmp_path / "a/data/dataset_info.json", "{}")
    named = opened(chats_config(tmp_path / "a", json.dumps(RECORDS), "train.json"))
    assert {name: len(each) for name, each in named.items()} == {"train": 40, "test": 3}
    rows = [each | {"split": "test" if n < 5 else "train"} for n, each in enumerate(RECORDS)]
    divided = opened(chats_config(tmp_path / "b", json.dumps(rows), "all.json"))
    assert marked_texts(divided["test"]) == marked_texts(named["train"])[:5]


def test_a_csv_file_has_splits_and_names_its_lines(tmp_path):
    rows = 'instruction,output,Split\nhi,yö,train\n\n"two\nlines",b,test\n'
    splits = opened(chats_config(tmp_path, rows, "all.csv", format="chats"))
    assert marked_texts(splits["train"]) == [HI] and len(splits["test"]) == 1
    rows = rows.replace("Split", "label").replace("test", "False")
    assert "all.csv, line 4: its 'label'" in refused(
        chats_config(tmp_path, rows, "all.csv", format="chats")
    )


BAD = {
    "the role 'robot'": [USER, {"role": "robot", "content": "x"}],
    "no turn of the assistant": [USER, USER],
    "begins with the assistant's turn": [ANSWER, USER],
    "roles seem swapped": [{"role": "system", "content": "x"}, ANSWER, USER],
    "has no role": [USER, {"content": "x"}],
    "has no content": [USER, {"role": "assistant", "content": None}],
    "is not text: 5": chat("hi", 5),
    "the type 'image'": chat([{"type": "image"}], "x"),
    "weight = 0.5": [USER, ANSWER | {"weight": 0.5}],
    "role 'user' has weight = 1": [USER | {"weight": 1}, ANSWER],
    "the limit is 2,000": [USER, ANSWER] * 1001,
    "arguments of 'add' is not JSON": [USER, ANSWER | {"function_call": CALL | {"arguments": "{"}}],
    "it has 'images'": {"messages": [USER, ANSWER], "images": ["a.jpg"]},
    "'label' is false": {"prompt": [USER], "completion": [ANSWER], "label": False},
    "both messages and conversations": {"messages": [USER, ANSWER], "conversations": [USER, NO]},
    "a pair, unlike the first": PAIRS["prompt"],
    "no conversation, only the fields text": {"text": "x"},
    "not a JSON object": 5,
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_record_is_named_with_its_line(tmp_path, cause):
    message = refused(chats_config(tmp_path, [*RECORDS[:2], BAD[cause]]))
    assert "train.jsonl, line 3: " in message and cause in message
    assert 'bad_documents = "skip"' in message


def test_bad_records_can_be_skipped_and_the_others_keep_their_rows(tmp_path, caplog):
    lines = "{broken\n" + as_lines([RECORDS[0], *BAD.values(), RECORDS[1]])
    source = opened(chats_config(tmp_path, lines, bad_documents="skip"))["train"]
    assert [source.key(n) for n in range(len(source))] == [
        "train.jsonl:1",
        f"train.jsonl:{len(BAD) + 2}",
    ]
    assert (
        source.remark.startswith(f"{len(BAD) + 1} documents") and str(tmp_path) not in source.remark
    )
    assert all(f"line {n + 3}: " in caplog.text for n in range(len(BAD)))


def test_a_broken_array_is_named_with_its_line(tmp_path):
    text = json.dumps(RECORDS, indent=1).replace('"group": 2', '"group" 2', 1)
    line = text[: text.index('"group" 2')].count("\n") + 1
    assert f"(line {line}, column" in refused(chats_config(tmp_path, text, "a.json"))


def test_chats_without_a_tokenizer_ask_for_one(tmp_path):
    message = refused(write(tmp_path / "train.jsonl", LINES))
    assert "holds chats, which need your model's tokenizer" in message


def test_records_with_a_text_stay_documents(tmp_path):
    record = {"instruction": "hi", "output": "yö", "text": "hi yö"}
    assert format_of(chats_config(tmp_path, [record])) == "documents"
    assert marked_texts(opened(chats_config(tmp_path, [record], format="chats"))["train"]) == [HI]
