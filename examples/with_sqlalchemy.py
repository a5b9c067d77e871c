"""SQLAlchemy's ORM. Usage: with_sqlalchemy.py CONNECTION_STRING"""

import sys

import numpy as np
from pgvector.sqlalchemy import VECTOR
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Index, create_engine, insert, select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "sqlalchemy_items"
    __table_args__ = (
        Index(
            "sqlalchemy_items_embedding_idx",
            "embedding",
            postgresql_using="gpu_ivfpq",
            postgresql_ops={"embedding": "vector_cosine_ops"},
        ),
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    category: Mapped[int]
    embedding: Mapped[np.ndarray] = mapped_column(VECTOR(32))


random = np.random.default_rng(0)
embeddings = random.standard_normal((10_000, 32), np.float32)
query = random.standard_normal(32, np.float32)

engine = create_engine("postgresql+psycopg://", connect_args=conninfo_to_dict(sys.argv[1]))
with engine.begin() as connection:
    connection.execute(text("CREATE EXTENSION IF NOT EXISTS ann CASCADE"))
# The index starts empty, and trains itself in the background once it has enough rows.
Base.metadata.create_all(engine)

with Session(engine) as session:
    rows = [{"category": n % 20, "embedding": vector} for n, vector in enumerate(embeddings)]
    session.execute(insert(Item), rows)
    session.execute(text("ANALYZE sqlalchemy_items"))
    session.commit()

    distance = Item.embedding.cosine_distance(query)
    nearest = select(Item).order_by(distance).limit(10)
    for title, statement in {
        "nearest": nearest,
        "second page": nearest.offset(10),
        "in a category": nearest.where(Item.category == 7),
        "within a distance": nearest.where(distance < 0.45),
    }.items():
        print(f"{title}:", *(item.id for item in session.scalars(statement)))

Base.metadata.drop_all(engine)
