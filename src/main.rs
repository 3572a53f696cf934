//! The `imgbuild` command.

fn main() -> std::process::ExitCode {
    imgbuild::main()
}
