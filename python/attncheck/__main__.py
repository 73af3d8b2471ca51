from attncheck.command import get_executable_path, main

main(get_executable_path())
