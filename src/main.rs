fn main() -> std::process::ExitCode {
    pudu::cli::main()
}
