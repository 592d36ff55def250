"""Turns users' dialogue files into a corpus.

1. `paths` finds the files, and `files.DialogueFiles` reads them together.
2. `containers/` turns each file's bytes into lines or records, and `formats/` turns those into messages.
3. The messages are written to a `spool` on disk, where the `database` queries them: `ordering` gives parents to those
   that have only times and quotes, `duplicates` finds conversations that files share, and `linking` builds the trees.
4. `preparing/` splits, cleans and encodes the trees, and writes the corpus.
"""
