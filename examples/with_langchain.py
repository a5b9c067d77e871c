"""LangChain's PGVectorStore, over WordNet's foods. Usage: with_langchain.py CONNECTION_STRING"""

import sys
from dataclasses import dataclass

import psycopg
from langchain_core.embeddings import Embeddings
from langchain_postgres import PGEngine, PGVectorStore
from langchain_postgres.v2.indexes import BaseIndex

import wordnet
from minilm import WIDTH, MiniLM


@dataclass
class GpuIvfpqIndex(BaseIndex):
    index_type: str = "gpu_ivfpq"
    target_recall: float = 0.95

    def index_options(self) -> str:
        return f"(target_recall = {self.target_recall})"


class MiniLMEmbeddings(Embeddings):
    def __init__(self) -> None:
        self.model = MiniLM()

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return self.model.embed(texts).tolist()

    def embed_query(self, text: str) -> list[float]:
        return self.embed_documents([text])[0]


with psycopg.connect(sys.argv[1]) as db:
    db.execute("CREATE EXTENSION IF NOT EXISTS ann CASCADE")

engine = PGEngine.from_connection_string(
    "postgresql+psycopg://", connect_args=psycopg.conninfo.conninfo_to_dict(sys.argv[1])
)
engine.init_vectorstore_table("langchain_foods", vector_size=WIDTH)
store = PGVectorStore.create_sync(engine, MiniLMEmbeddings(), "langchain_foods")

foods = wordnet.entries("food")
store.add_texts([food.definition for food in foods], [{"word": food.word} for food in foods])
store.apply_vector_index(GpuIvfpqIndex())

for document, distance in store.similarity_search_with_score("fermented apple juice", k=5):
    print(f"{distance:.2f}  {document.metadata['word']}: {document.page_content}")

engine.drop_table("langchain_foods")
