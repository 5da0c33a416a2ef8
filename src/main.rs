fn main() -> std::process::ExitCode {
    pgsqueal::cli::main()
}
