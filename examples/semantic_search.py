"""A reverse dictionary: describe a thing, and find its name among WordNet's definitions.

The first run for a topic embeds its definitions into the table wordnet_TOPIC, which then stays.
"""

import argparse

import psycopg
from pgvector.psycopg import register_vector

import wordnet
from minilm import WIDTH, MiniLM


def load(db: psycopg.Connection, table: str, entries: list[wordnet.Entry], model: MiniLM) -> None:
    print(f"Embedding {len(entries):,} definitions")
    embeddings = model.embed([entry.definition for entry in entries])
    db.execute(f"CREATE TABLE {table} (word text, definition text, embedding vector({WIDTH}))")
    with db.cursor().copy(f"COPY {table} FROM STDIN (FORMAT binary)") as copy:
        copy.set_types(["text", "text", "vector"])
        for entry, embedding in zip(entries, embeddings, strict=True):
            copy.write_row((entry.word, entry.definition, embedding))
    db.execute(f"CREATE INDEX ON {table} USING gpu_ivfpq (embedding vector_cosine_ops)")
    db.commit()


def search(db: psycopg.Connection, table: str, description: str, model: MiniLM) -> None:
    rows = db.execute(
        f"SELECT word, definition, embedding <=> %s AS distance FROM {table}"
        " ORDER BY distance LIMIT 5",
        [model.embed([description])[0]],
    )
    print(f"\n{description}")
    for word, definition, distance in rows:
        print(f"{distance:.2f}  {word}: {definition}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("connection_string")
    parser.add_argument("descriptions", nargs="+")
    parser.add_argument("--topic", choices=[*wordnet.TOPICS, "all"], default="animal")
    options = parser.parse_args()
    table, model = f"wordnet_{options.topic}", MiniLM()

    with psycopg.connect(options.connection_string) as db:
        db.execute("CREATE EXTENSION IF NOT EXISTS ann CASCADE")
        register_vector(db)
        if db.execute("SELECT to_regclass(%s)", [table]).fetchone() == (None,):
            load(db, table, wordnet.entries(options.topic), model)
        for description in options.descriptions:
            search(db, table, description, model)


if __name__ == "__main__":
    main()
