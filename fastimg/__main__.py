from fastimg.cli import main

main(prog_name="fastimg")
