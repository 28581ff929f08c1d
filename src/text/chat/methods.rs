//! Python's string methods, where `minijinja-contrib` lacks them or differs.

use minijinja::value::from_args;
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::jinja::fault;

pub fn call(state: &mut State, value: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    let Some(text) = value.as_str() else { return pycompat::unknown_method_callback(state, value, method, args) };
    // The engine charges for what a method returns, but not for what it reads.
    state.consume_fuel(text.len() as u64 / 16)?;
    Ok(match method {
        "strip" | "lstrip" | "rstrip" => strip(text, method, from_args::<(Option<&str>,)>(args)?.0).into(),
        "removeprefix" => text.strip_prefix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(from_args::<(&str,)>(args)?.0).unwrap_or(text).into(),
        "partition" | "rpartition" => {
            let (separator,): (&str,) = from_args(args)?;
            let around = |(left, right)| [left, separator, right];
            let parts = match method {
                "partition" => text.split_once(separator).map_or([text, "", ""], around),
                _ => text.rsplit_once(separator).map_or(["", "", text], around),
            };
            Value::from_iter(parts)
        }
        "rsplit" => {
            let (separator, limit): (Option<&str>, Option<i64>) = from_args(args)?;
            let reversed = |text: &str| text.chars().rev().collect::<String>();
            let args = [separator.map(reversed).into(), limit.into()];
            let parts = call(state, &reversed(text).into(), "split", &args)?.reverse()?;
            parts.try_iter()?.map(|part| reversed(&part.to_string())).collect()
        }
        "index" | "rindex" => match call(state, value, &method.replace("index", "find"), args)? {
            place if place == Value::from(-1) => return Err(fault("substring not found")),
            place => place,
        },
        _ => return pycompat::unknown_method_callback(state, value, method, args),
    })
}

pub fn trim(value: &Value, characters: Option<&str>) -> String {
    strip(&value.to_string(), "strip", characters).to_owned()
}

fn strip<'a>(text: &'a str, method: &str, characters: Option<&str>) -> &'a str {
    let mut set: Option<Vec<char>> = characters.map(|characters| characters.chars().collect());
    set.iter_mut().for_each(|set| set.sort_unstable());
    let stripped = |c: char| match &set {
        Some(set) => set.binary_search(&c).is_ok(),
        None => c.is_whitespace() || matches!(c, '\x1c'..='\x1f'),
    };
    match method {
        "lstrip" => text.trim_start_matches(stripped),
        "rstrip" => text.trim_end_matches(stripped),
        _ => text.trim_matches(stripped),
    }
}
