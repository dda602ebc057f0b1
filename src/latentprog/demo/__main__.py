import sys

if sys.argv[1:2] == ["equivalence"]:
    from latentprog.demo import equivalence

    equivalence.main(sys.argv[2:])
else:
    from latentprog.demo import horizon

    horizon.main(sys.argv[1:])
