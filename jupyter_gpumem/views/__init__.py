"""Turn results into documents, and documents into text or HTML."""
