"""`make bench`: ann beside pgvector's HNSW, through SQL."""
