import sys

from rehearsal import command

sys.exit(command.main(sys.argv[1:]))
