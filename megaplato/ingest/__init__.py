"""From users' files to a corpus.

1. `paths` finds the files, and `files.Files` reads them together.
2. `containers/` turns each file's bytes into lines or records, and `formats/` turns those into messages.
3. The messages wait in a `spool` on disk, where the `database` works on them: `ordering` gives parents to those that
   have only times and quotes, `copies` finds conversations that two files share, and `linking` makes trees of them all.
4. `preparing/` splits, cleans and encodes the trees, and writes the corpus.
"""
