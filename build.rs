//! The catalogue is embedded in the binary, so a change to it must rebuild the binary.

fn main() {
    println!("cargo::rerun-if-changed=layers");
    println!("cargo::rerun-if-changed=specs");
}
