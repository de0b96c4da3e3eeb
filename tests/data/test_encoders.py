"""An encoder's record holds all that it needs, and encoding in memory gives what reading a file does."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pytest
import samples
import torch

import trainer
from trainer.data.encoders.encoder import restore
from trainer.errors import Refused


def through_json(encoder):
    restored = restore(json.loads(json.dumps(encoder.to_json())))
    assert restored == encoder
    return restored


def test_a_table_in_memory_is_encoded_as_its_file_is(cli):
    samples.write_csv("people.csv", samples.people(120))
    cli.fit("run", "config=table data.path=people.csv data.target=outcome train.steps=2")
    trained = trainer.load("run")
    encoder, from_file = through_json(trained.encoder), trained.preprocess("people.csv")
    assert encoder.schema == trained.schema
    typed = pa.csv.read_csv("people.csv")
    as_text = pa.csv.ConvertOptions(column_types=dict.fromkeys(typed.column_names, pa.string()))
    for table in (typed, pa.csv.read_csv("people.csv", convert_options=as_text)):
        assert torch.equal(encoder.encode(table.select(table.column_names[::-1])), from_file)
        assert torch.equal(torch.cat([encoder.encode(table.slice(row, 1)) for row in range(10)]), from_file[:10])
    blank = pa.table({name: pa.nulls(2) for name in typed.column_names})
    assert encoder.encode(blank).shape == (2, from_file.shape[1])
    assert encoder.encode(typed.slice(0, 0)).shape == (0, from_file.shape[1])
    assert encoder.decode(torch.tensor([1, 0])) == list(trained.schema.target.classes[1::-1])
    with pytest.raises(Refused, match=r"Row 1, column height: 'tall' is not a number"):
        encoder.encode(typed.slice(0, 1).drop_columns("height").append_column("height", [["tall"]]))
    with pytest.raises(Refused, match="lacks the columns height"):
        encoder.encode(typed.drop_columns("height"))


def test_images_and_documents_in_memory_are_encoded_as_their_files_are(cli):
    samples.write_images("pictures", 6)
    samples.write_documents("letters", 6)
    cli.fit("images", "data=images data.path=pictures train.steps=1")
    cli.fit("documents", "config=text data.path=letters train.steps=1 model.width=8 model.heads=1")
    picture, letter = (min(Path(folder).glob("*/*.*")) for folder in ("pictures", "letters"))
    images, documents = trainer.load("images"), trainer.load("documents")
    assert torch.equal(through_json(images.encoder).encode([picture.read_bytes()]), images.preprocess(picture))
    tokens = through_json(documents.encoder).encode([letter.read_text().strip()])
    assert torch.equal(tokens.values, documents.preprocess(letter).values)
    assert (images.encoder.schema, documents.encoder.schema) == (images.schema, documents.schema)


def test_a_record_that_is_damaged_or_newer_is_refused(cli):
    Path("book.txt").write_text("so fine and so grim. " * 30)
    cli.fit("run", "config=text data.path=book.txt data.context=8 train.steps=1 model.width=8 model.heads=1")
    encoder = through_json(trainer.load("run").encoder)
    assert encoder.decode(encoder.encode("so grim")) == "so grim"
    for change in ({"version": 99}, {"kind": "os:system"}, {"surprise": 1}):
        Path("run/preprocessing.json").write_text(json.dumps(encoder.to_json() | change))
        assert "preprocessing.json" in cli.refused("predict run prompt=so")
