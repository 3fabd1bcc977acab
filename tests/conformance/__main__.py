from tests.conformance.cli import main

main()
