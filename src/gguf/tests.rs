use fastrand::Rng;

use super::*;

fn write(metadata: &Metadata, tensors: &[(Declaration, Vec<u8>)]) -> Vec<u8> {
    let declarations: Vec<_> = tensors.iter().map(|(declaration, _)| declaration.clone()).collect();
    let mut writer = Writer::new(Vec::new(), metadata, &declarations).unwrap();
    tensors.iter().flat_map(|(_, data)| data.chunks(97)).for_each(|piece| writer.write(piece).unwrap());
    writer.finish().unwrap()
}

fn read(file: &[u8]) -> Result<Gguf> {
    Gguf::from_bytes(file.to_vec().into())
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, wanted: &str) {
    let message = format!("{:#}", result.err().unwrap_or_else(|| panic!("accepted, where {wanted:?} was due")));
    assert!(message.contains(wanted) && !message.contains(char::is_control), "{message:?} lacks {wanted:?}");
}

fn random_text(rng: &mut Rng) -> String {
    (0..rng.usize(..6)).map(|_| rng.char(..)).collect()
}

fn random_value(rng: &mut Rng) -> Value {
    let items = 0..rng.usize(..9);
    match rng.u8(..9) {
        0 => rng.u16(..).into(),
        1 => rng.i32(..).into(),
        2 => rng.u64(..).into(),
        3 => rng.f32().into(),
        4 => rng.bool().into(),
        5 => random_text(rng).into(),
        6 => items.map(|_| rng.u32(..)).collect(),
        7 => items.map(|_| rng.bool()).collect(),
        _ => items.map(|_| random_text(rng)).collect(),
    }
}

fn random_tensor(name: String, rng: &mut Rng) -> (Declaration, Vec<u8>) {
    let kind = Type::ALL[rng.usize(..Type::ALL.len())];
    let mut dims = vec![kind.block_len() * rng.usize(1..3)];
    dims.extend((0..rng.usize(..4)).map(|_| rng.usize(1..3)));
    let data = (0..kind.bytes_for(dims.iter().product()).unwrap()).map(|_| rng.u8(..)).collect();
    (Declaration { name, dims, kind }, data)
}

fn random_contents(rng: &mut Rng) -> (Metadata, Vec<(Declaration, Vec<u8>)>) {
    let mut metadata = Metadata::default();
    for _ in 0..rng.usize(..12) {
        metadata.set(&random_text(rng), random_value(rng));
    }
    if rng.bool() {
        metadata.set("general.alignment", 1u32 << rng.u32(..9));
    }
    (metadata, (0..rng.usize(1..5)).map(|index| random_tensor(format!("t{index}"), rng)).collect())
}

#[test]
fn what_is_written_is_read_back() {
    for seed in 0..300 {
        let (metadata, tensors) = random_contents(&mut Rng::with_seed(seed));
        let mut file = write(&metadata, &tensors);
        file[4] = 2 + seed as u8 % 2;
        let gguf = read(&file).unwrap();
        assert!(gguf.metadata.iter().eq(metadata.iter()), "seed {seed}");
        let found = gguf.tensors().cloned();
        let found = found.map(|Tensor { name, dims, kind, data }| (Declaration { name, dims, kind }, data.to_vec()));
        assert!(found.eq(tensors), "seed {seed}");
    }
}

#[test]
fn a_file_cut_anywhere_is_named_with_its_size() {
    for seed in 0..10 {
        let (metadata, tensors) = random_contents(&mut Rng::with_seed(seed));
        let file = write(&metadata, &tensors);
        let size = tensors.last().unwrap().1.len();
        let end = file.len() - (size.next_multiple_of(part::alignment(&metadata).unwrap()) - size);
        for len in 4..end {
            assert_refused(read(&file[..len]), &format!(" bytes, found {len};"));
        }
        assert_refused(read(&file[..end - 1]), &format!("cut short: expected {} bytes", file.len()));
        assert!(read(&file[..end]).is_ok(), "the last padding is optional");
    }
}

#[test]
fn getters_convert_widths_and_name_the_key_of_a_wrong_type() {
    let mut written = Metadata::default();
    written.set("small", 7u16);
    written.set("negative", -1i32);
    written.set("half", 0.5f32);
    written.set("flags", vec![true, false]);
    written.set("words", vec!["a", "", "\u{1b}é"]);
    let metadata = read(&write(&written, &[])).unwrap().metadata;
    assert_eq!(metadata.uint("small").unwrap(), Some(7));
    assert_eq!(metadata.floats("half").unwrap(), Some(vec![0.5]));
    assert_eq!(metadata.ints("flags").unwrap(), Some(vec![1, 0]));
    assert_eq!(metadata.strings("words").unwrap(), Some(vec!["a", "", "\u{1b}é"]));
    assert_eq!(metadata.string("absent").unwrap(), None);
    assert_refused(metadata.uint("negative"), "metadata negative must be a whole number");
    assert_refused(metadata.uint("half"), "metadata half must be a whole number");
    assert_refused(metadata.bool("flags"), "metadata flags must be true or false, not a list");
    assert_refused(metadata.floats("words"), "metadata words must be a list of numbers");
}

fn header(tensors: u64, keys: u64) -> Vec<u8> {
    [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &keys.to_le_bytes()].concat()
}

fn name(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A type's number and a length: how both a string and an array's elements begin.
fn counted(kind: u32, len: u64) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &len.to_le_bytes()].concat()
}

fn entry(text: &str, dims: &[u64], kind: u32, offset: u64) -> Vec<u8> {
    let dims_bytes = dims.iter().flat_map(|dim| dim.to_le_bytes()).collect();
    [name(text), (dims.len() as u32).to_le_bytes().to_vec(), dims_bytes, counted(kind, offset)].concat()
}

#[test]
fn claims_past_the_limits_are_refused() {
    let array = 9u32.to_le_bytes().to_vec();
    let key = |value: &[Vec<u8>]| [header(0, 1), name("k\u{1b}[2J"), value.concat()].concat();
    let tensor = |dims: &[u64], kind, offset| [header(1, 0), entry("t\n", dims, kind, offset)].concat();
    let cases = [
        (header(u64::MAX, 0), "number of tensors is 18446744073709551615, over the limit"),
        (header(0, 1 << 40), "number of metadata keys"),
        ([header(0, 1), vec![0xff; 8]].concat(), "a name's length"),
        (key(&[counted(8, 1 << 62)]), "a string's length"),
        (key(&[counted(13, 0)]), "13 is not a type of value"),
        (key(&[array.clone(), counted(10, 1 << 61)]), "an array's length"),
        (key(&[array.clone(), counted(8, 1 << 20)]), "cut short"),
        (key(&[array, counted(9, 1).repeat(10_000)]), "nested deeper"),
        ([header(0, 2), [name("k"), counted(8, 0)].concat().repeat(2)].concat(), "\"k\" occurs twice"),
        ([header(0, 1), name("general.alignment"), counted(10, 0)].concat(), "not a power of two"),
        (tensor(&[1; 5], 0, 0), "5 dimensions"),
        (tensor(&[1 << 32], 0, 0), "a dimension is"),
        (tensor(&[1 << 24; 4], 0, 0), "overflows"),
        (tensor(&[33], 2, 0), "rows of 33 are not whole Q4_0 blocks"),
        (tensor(&[256], 19, 0), "type IQ1_S is not supported"),
        ([header(2, 0), entry("a", &[2048], 42, 0), entry("b", &[8], 0, 544)].concat(), "blocks of 128 weights"),
        (tensor(&[256], 999, 0), "type 999 is not supported"),
        (tensor(&[8], 0, 4), "not a multiple of 32"),
        (tensor(&[8], 0, u64::MAX - 31), "beyond any file"),
        (tensor(&[8], 0, 1 << 62), "cut short"),
        ([header(2, 0), entry("a", &[9], 0, 0), entry("b", &[8], 0, 32)].concat(), "\"b\" overlaps"),
        ([header(2, 0), entry("a", &[8], 0, 0), entry("a", &[8], 0, 32), vec![0; 99]].concat(), "occurs twice"),
    ];
    for (file, wanted) in cases {
        assert_refused(read(&file), wanted);
    }
}

#[test]
fn the_writer_holds_its_caller_to_the_declarations() {
    let declared = [Declaration { name: "t".into(), dims: vec![2], kind: Type::F32 }];
    let writer = || Writer::new(Vec::new(), &Metadata::default(), &declared).unwrap();
    assert_refused(writer().write(&[0; 9]), "longer than was declared");
    assert_refused(writer().finish(), "lack their data");
}

#[test]
fn split_files_open_from_the_first_part() {
    let folder = tempfile::tempdir().unwrap();
    let path = |number: u16| folder.path().join(format!("m-{:05}-of-00003.gguf", number + 1));
    let save = |at: u16, number: u16| {
        let mut metadata = Metadata::default();
        metadata.set("split.no", number);
        metadata.set("split.count", 3u16);
        metadata.set("split.tensors.count", 3i32);
        let tensor = random_tensor(format!("t{at}"), &mut Rng::with_seed(at.into()));
        std::fs::write(path(at), write(&metadata, std::slice::from_ref(&tensor))).unwrap();
        tensor.1
    };
    let data = [save(0, 0), save(1, 1), save(2, 2)];
    for mmap in [true, false] {
        assert!(Gguf::open(&path(0), mmap).unwrap().tensors().map(|tensor| tensor.data.to_vec()).eq(data.clone()));
    }
    assert_refused(Gguf::open(&path(1), true), "open the first, which ends in -00001-of-00003.gguf");
    save(2, 1);
    assert_refused(Gguf::open(&path(0), true), "is not part 3 of 3");
    std::fs::remove_file(path(2)).unwrap();
    assert_refused(Gguf::open(&path(0), true), &format!("part 3 of 3 is missing: {}", path(2).display()));
    std::fs::rename(path(0), folder.path().join("m.gguf")).unwrap();
    assert_refused(Gguf::open(&folder.path().join("m.gguf"), true), "its name must end in -00001-of-00003.gguf");
}

#[test]
fn the_fingerprint_sees_a_change_to_any_weight() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let declaration = Declaration { name: "t".into(), dims: vec![4096], kind: Type::F32 };
    let mut bytes = write(&Metadata::default(), &[(declaration, vec![0; 16384])]);
    std::fs::write(&file, &bytes).unwrap();
    file.as_file().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let fingerprint = |mmap| Gguf::open(file.path(), mmap).unwrap().fingerprint();
    let before = fingerprint(true);
    assert_eq!(before, fingerprint(false));
    bytes[8000] = 1;
    std::fs::write(&file, &bytes).unwrap();
    assert_ne!(before, fingerprint(true));
}
