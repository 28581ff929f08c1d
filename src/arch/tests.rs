use std::path::Path;

use super::*;

#[test]
fn every_tiny_model_loads() {
    for group in ["arch", "type"] {
        for entry in std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("models/tiny").join(group)).unwrap() {
            let path = entry.unwrap().path();
            if path.extension().unwrap() == "gguf" {
                assert_eq!(load(&Gguf::open(&path, true).unwrap()).expect(path.to_str().unwrap()).vocab(), 301);
            }
        }
    }
}
