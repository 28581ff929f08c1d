//! Picks a GGUF from a repository's file names.

use super::convert;

/// What to take when no type is named: Q4_0, else the nearest to it that pudu runs.
#[rustfmt::skip]
pub const PREFERENCE: &[&str] = &[
    "Q4_0", "Q4_K_M", "Q4_K_S", "Q4_K", "IQ4_NL", "IQ4_XS", "Q4_1", "Q4_K_XL", "MXFP4", "MXFP4_MOE", "Q5_K_M", "Q5_K_S",
    "Q5_0", "Q6_K", "Q8_0", "Q3_K_M",
    // Models come in these types when they were trained for them, so their floats are no better.
    "Q2_0", "Q1_0",
    "F16", "BF16", "F32",
    "Q3_K_XL", "Q3_K_L", "IQ3_M", "IQ3_S", "Q3_K_S", "IQ3_XS", "IQ3_XXS", "Q2_K_XL", "Q2_K_L", "Q2_K", "IQ2_M", "IQ2_S",
    "IQ2_XS", "IQ2_XXS",
];

/// Where a repository has one of these, its plain Q2_0 is an earlier format.
const PRESENT_Q2_0: [&str; 2] = ["Q2_0_g64", "Q2_g64"];

/// The file for `tag`, followed by its other parts if it is split.
pub fn gguf(paths: &[String], tag: Option<&str>) -> Option<Vec<String>> {
    let models = models(paths);
    // The shortest path is the plain model, and not a variant or a copy in a subfolder.
    let shortest = |tag: &str| models.iter().copied().filter(|path| carries(path, tag)).min_by_key(|path| path.len());
    let tagged = |tag: &str| {
        let better = PRESENT_Q2_0.into_iter().filter(|_| tag.eq_ignore_ascii_case("Q2_0"));
        better.chain([tag]).find_map(shortest)
    };
    // A file that is named in full is the user's choice, whatever else its name suggests.
    let named = |tag: &str| paths.iter().map(String::as_str).find(|path| is_gguf(path) && *path == first_part(tag));
    let first = match tag {
        Some(tag) => named(tag).or_else(|| tagged(tag))?,
        None => PREFERENCE.iter().copied().find_map(tagged).or((models.len() == 1).then(|| models[0]))?,
    };
    Some(parts(first))
}

/// `first`, followed by its other parts if it is split.
pub fn parts(first: &str) -> Vec<String> {
    match split(first) {
        Some((stem, _, count @ 1..)) => {
            (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect()
        }
        _ => vec![first.to_owned()],
    }
}

/// The projectors for the model of this `tag`, the best first: its own type if that is a float, and else the fastest.
pub fn projectors(paths: &[String], tag: Option<&str>) -> Vec<String> {
    const TYPES: [&str; 4] = ["Q8_0", "F16", "BF16", "F32"];
    let own = TYPES.into_iter().filter(|kind| tag.is_some_and(|tag| tag.eq_ignore_ascii_case(kind)));
    let model = gguf(paths, tag).map(|parts| parts[0].to_ascii_lowercase()).unwrap_or_default();
    let mut found: Vec<_> = paths.iter().filter(|path| is_projector(path)).cloned().collect();
    // A repository may hold models of several sizes.
    let is_common = |word: &str| ["mmproj", "model"].contains(&word) || TYPES.iter().any(|kind| carries(word, kind));
    let is_foreign = |word: &&str| !is_common(word) && model.split(['-', '.', '/']).all(|own| own != *word);
    let foreign = |path: &String| path.to_ascii_lowercase().split(['-', '.', '/']).filter(is_foreign).count();
    let fewest = found.iter().map(foreign).min();
    found.retain(|path| Some(foreign(path)) == fewest);
    found.sort_by_cached_key(|path| {
        (own.clone().chain(TYPES).take_while(|kind| !carries(path, kind)).count(), path.len())
    });
    found
}

pub fn is_projector(path: &str) -> bool {
    is_gguf(path) && path.to_ascii_lowercase().contains("mmproj")
}

pub fn is_gguf(path: &str) -> bool {
    path.to_ascii_lowercase().ends_with(".gguf")
}

/// The file that a run starts from, if `path` is a later part of a split model.
pub fn first_part(path: &str) -> String {
    split(path).map_or(path.into(), |(stem, _, count)| format!("{stem}-00001-of-{count:05}.gguf"))
}

/// A short tag that picks the model that `path` belongs to: its type, or else its path.
pub fn tag_of(paths: &[String], path: &str) -> String {
    let first = first_part(path);
    let stem = split(&first).map_or(&first[..first.len() - ".gguf".len()], |(stem, ..)| stem);
    let picks = |tag: &&str| gguf(paths, Some(tag)).is_some_and(|parts| parts[0] == first);
    let mut endings = stem.rmatch_indices(['-', '.', '/']).map(|(at, _)| &stem[at + 1..]).take(2);
    endings.find(picks).unwrap_or(&first).to_owned()
}

pub fn has_safetensors(paths: &[String]) -> bool {
    paths.iter().any(|path| path == convert::WEIGHTS || path == convert::INDEX)
}

/// Says why nothing fits `tag`, and what there is instead.
pub fn lack(paths: &[String], tag: Option<&str>) -> String {
    let mut offers: Vec<String> = models(paths).iter().map(|path| path.escape_debug().to_string()).collect();
    if has_safetensors(paths) {
        let types: Vec<_> = convert::FileType::ALL.iter().map(ToString::to_string).collect();
        offers.push(format!("safetensors that convert to {}", types.join(", ")));
    }
    match tag {
        _ if offers.is_empty() => format!("it has neither a GGUF model nor {}", convert::WEIGHTS),
        Some(tag) => format!("it has no GGUF of type {tag:?}, only {}", offers.join(", ")),
        None => format!("add :TYPE or :FILE to choose from {}", offers.join(", ")),
    }
}

/// The GGUFs that a run can start from: no vision projectors, drafters, importance data or later parts.
fn models(paths: &[String]) -> Vec<&str> {
    let is_model = |path: &&str| {
        let name = path.rsplit('/').next().unwrap_or(path).to_ascii_lowercase();
        let importance_data = name.contains("imatrix") && !PREFERENCE.iter().any(|tag| carries(path, tag));
        let companion = is_projector(path) || is_drafter(path) || importance_data;
        name.ends_with(".gguf") && !companion && split(path).is_none_or(|(_, part, count)| part == 1 && count > 0)
    };
    let mut models: Vec<_> = paths.iter().map(String::as_str).filter(is_model).collect();
    let is_marked = |path: &str| path.to_ascii_lowercase().contains("-mtp");
    // If every file has this mark, they are whole models that have kept their drafting block.
    if !models.iter().all(|path| is_marked(path)) {
        models.retain(|path| !is_marked(path));
    }
    models
}

/// Publishers put a drafter in a folder of its own, or mark the start or the end of its name.
fn is_drafter(path: &str) -> bool {
    const MARKS: [&str; 4] = ["mtp", "eagle3", "dflash", "dspark"];
    let path = path.to_ascii_lowercase();
    let (folders, name) = path.rsplit_once('/').unwrap_or(("", &path));
    let stem = split(name).map_or(name.trim_end_matches(".gguf"), |(stem, ..)| stem);
    let words: Vec<_> = stem.split(['-', '_', '.']).collect();
    let marks = |(index, word): (usize, &&str)| {
        MARKS.contains(word) && (*word != "mtp" || index == 0 || index + 1 == words.len())
    };
    folders.split('/').any(|folder| MARKS.contains(&folder)) || words.iter().enumerate().any(marks)
}

/// Whether `tag` stands in `path` as a whole: Q4_0 is not in Q4_0_4_8, nor Q4_K in Q4_K_M, nor F16 in BF16.
fn carries(path: &str, tag: &str) -> bool {
    let [path, tag] = [path, tag].map(|text| text.to_ascii_lowercase().replace("fp16", "f16").replace("fp32", "f32"));
    !tag.is_empty()
        && path.match_indices(&tag).any(|(at, _)| {
            let after = &path[at + tag.len()..];
            // One or two characters after an underscore go on with the type; a word does not.
            let longer = after.strip_prefix('_').is_some_and(|rest| rest.find(['_', '-', '.', '/']) <= Some(2));
            !path[..at].ends_with(char::is_alphanumeric) && !after.starts_with(char::is_alphanumeric) && !longer
        })
}

/// The stem, the part and the count of `STEM-00002-of-00003.gguf`.
fn split(path: &str) -> Option<(&str, u32, u32)> {
    let (rest, count) = path.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    (part.len() == 5 && count.len() == 5).then_some((stem, part.parse().ok()?, count.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(paths: &str, tag: Option<&str>) -> Option<String> {
        gguf(&paths.split(' ').map(String::from).collect::<Vec<_>>(), tag).map(|parts| parts.join(" "))
    }

    #[test]
    fn a_type_matches_only_as_a_whole() {
        let paths = "m-Q4_0_4_8.gguf m-Q4_K_M.gguf m-BF16.gguf m-IQ4_XS.gguf old/model.q4_0.gguf model.q4_0.gguf model-fp16.gguf";
        assert_eq!(choose(paths, None).unwrap(), "model.q4_0.gguf");
        assert_eq!(choose(paths, Some("F16")).unwrap(), "model-fp16.gguf");
        assert_eq!(choose(paths, Some("q4_k_m")).unwrap(), "m-Q4_K_M.gguf");
        assert_eq!(choose(paths, Some("old/model.q4_0.gguf")).unwrap(), "old/model.q4_0.gguf");
        assert_eq!(choose("a_q4_0_qat.gguf a_q8_0.gguf", None).unwrap(), "a_q4_0_qat.gguf");
        for absent in ["Q4_K", "Q4_XS", "Q8_0", ""] {
            assert_eq!(choose(paths, Some(absent)), None, "{absent}");
        }
    }

    #[test]
    fn without_q4_0_the_nearest_or_the_only_one_is_taken() {
        assert_eq!(choose("m-F16.gguf m-Q8_0.gguf m-Q4_K_M.gguf m-IQ1_S.gguf", None).unwrap(), "m-Q4_K_M.gguf");
        assert_eq!(choose("README.md imatrix.gguf model.gguf", None).unwrap(), "model.gguf");
        assert_eq!(choose("one.gguf other.gguf", None), None);
    }

    #[test]
    fn a_model_that_was_trained_for_few_bits_is_taken_in_them() {
        assert_eq!(choose("m-F16.gguf m-Q1_0.gguf", None).unwrap(), "m-Q1_0.gguf");
        assert_eq!(choose("m-F16.gguf m-MXFP4_MOE.gguf m-Q8_0.gguf", None).unwrap(), "m-MXFP4_MOE.gguf");
        assert_eq!(choose("m-UD-IQ1_S.gguf m-UD-IQ2_XXS.gguf m-UD-IQ3_XXS.gguf", None).unwrap(), "m-UD-IQ3_XXS.gguf");
        for present in ["m-Q2_0_g64.gguf", "m-Q2_g64.gguf"] {
            let paths = format!("m-F16.gguf m-PQ2_0.gguf m-Q2_0.gguf {present}");
            assert_eq!([None, Some("q2_0")].map(|tag| choose(&paths, tag).unwrap()), [present; 2]);
        }
    }

    #[test]
    fn companions_are_not_models() {
        assert_eq!(choose("mmproj-Q4_0.gguf mtp-m-Q4_0.gguf model-Q8_0.gguf", None).unwrap(), "model-Q8_0.gguf");
        assert_eq!(choose("mmproj-F16.gguf", None), None);
    }

    #[test]
    fn a_projector_is_that_of_the_chosen_model_in_the_fastest_type() {
        let paths = "m-2B-Q4_0.gguf m-2B-f16.gguf m-8B-Q6_K.gguf mmproj-m-2B-f16.gguf mmproj-m-2B-Q8_0.gguf mmproj-m-8B-F32.gguf";
        let paths: Vec<_> = paths.split(' ').map(String::from).collect();
        let best = [None, Some("F16"), Some("Q6_K")].map(|tag| projectors(&paths, tag).remove(0));
        assert_eq!(best, ["mmproj-m-2B-Q8_0.gguf", "mmproj-m-2B-f16.gguf", "mmproj-m-8B-F32.gguf"]);
        assert_eq!(projectors(&paths, Some("m-8B-Q6_K.gguf")), ["mmproj-m-8B-F32.gguf"]);
    }

    #[test]
    fn a_drafter_is_taken_only_by_its_full_name() {
        let drafters = "MTP/m-Q4_0.gguf m-Q4_0-MTP.gguf eagle3-m-Q4_0.gguf dflash-m-Q4_0.gguf dspark-m-Q4_0.gguf";
        for drafter in drafters.split(' ').chain(["m-DFlash-Q4_0.gguf", "m-MTP-Q4_0.gguf"]) {
            let paths = format!("{drafter} m-UD-Q4_K_XL.gguf");
            assert_eq!(choose(&paths, None).unwrap(), "m-UD-Q4_K_XL.gguf");
            assert_eq!(choose(&paths, Some("Q4_0")), None);
            assert_eq!(choose(&paths, Some(drafter)).unwrap(), drafter);
        }
        assert_eq!(choose("m-MTP-Q8_0.gguf m-MTP-Q4_0.gguf", None).unwrap(), "m-MTP-Q4_0.gguf");
    }

    #[test]
    fn a_split_model_comes_with_all_its_parts() {
        let parts = "Q8_0/m-00001-of-00002.gguf Q8_0/m-00002-of-00002.gguf";
        assert_eq!(choose(&format!("m-Q4_0.gguf {parts}"), Some("q8_0")).unwrap(), parts);
    }
}
