from rocmbuild import files

from . import pages

for file, text in pages().items():
    files.write(file, text)
