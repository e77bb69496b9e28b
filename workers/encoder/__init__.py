"""The encoder worker, which turns each image into the rows that replace its placeholders."""
