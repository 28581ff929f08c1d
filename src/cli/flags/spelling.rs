//! llama.cpp's spellings: long flags with one dash or with underscores, and values that start with a dash.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use clap::error::ErrorKind;
use clap::{Arg, Command, Error};
use pudu::text::printable;

use super::escapes::unescape;

/// Rewrites each flag as `--name` or `--name=value`, which clap cannot mistake. Only `-e` changes a value.
pub fn respell(mut root: Command, arguments: impl Iterator<Item = OsString>) -> Result<Vec<OsString>, Error> {
    root.build();
    let mut arguments = arguments.peekable();
    let mut respelt: Vec<OsString> = arguments.next().into_iter().collect();
    let command = arguments.peek().and_then(|first| root.find_subcommand(first)).unwrap_or(&root);
    while let Some(argument) = arguments.next() {
        let word = argument.to_str().unwrap_or_default();
        if word == "--" {
            respelt.extend([argument].into_iter().chain(arguments));
            break;
        }
        let (flag, value) = word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
        let Some(arg) = find(command, flag) else {
            // Left to clap, `-rpc` would be the stop string "pc". `-n64` is fine.
            let name = flag.strip_prefix('-').unwrap_or_default();
            let is_letters = name.chars().all(|c| c.is_alphabetic() || "-_".contains(c));
            let is_word = name.starts_with('-') || name.starts_with(char::is_alphabetic) && is_letters;
            let refuse = |message: &str| {
                Err(Error::raw(ErrorKind::UnknownArgument, printable(&format!("{word} {message}")) + "\n"))
            };
            if is_word {
                return refuse(&format!("is not a flag of this command; the nearest is {}", nearest(command, flag)));
            }
            if command.get_name() == "pudu" && respelt.len() > 1 && respelt[1] != "help" && !word.starts_with('-') {
                return refuse("belongs to no flag: a subcommand comes first, and a prompt with spaces needs quotes");
            }
            respelt.push(argument);
            continue;
        };
        let range = arg.get_num_args().unwrap_or_default();
        let is_value = |next: &OsString| {
            range.min_values() > 0 || range.takes_values() && next.as_encoded_bytes().first() != Some(&b'-')
        };
        let mut value = value.map(OsString::from).or_else(|| arguments.next_if(is_value));
        // Its earlier form has the scale as a word of its own.
        let is_scale = |next: &OsString| next.to_str().is_some_and(|next| next.parse::<f32>().is_ok());
        if let Some(file) = value.as_mut().filter(|_| long_name(arg) == "lora-scaled")
            && let Some(scale) = arguments.next_if(is_scale)
        {
            file.extend([OsString::from(":"), scale]);
        }
        // `-h` and `--help` differ.
        let mut joined = OsString::from(if flag == "-h" { flag.into() } else { format!("--{}", long_name(arg)) });
        if let Some(value) = value {
            joined.extend([OsString::from("="), value]);
        }
        respelt.push(joined);
    }
    if respelt.iter().rfind(|word| *word == "--escape" || *word == "--no-escape").is_some_and(|last| last == "--escape")
    {
        let texts = ["--prompt=", "--system-prompt=", "--reverse-prompt="].map(str::as_bytes);
        for word in respelt.iter_mut().filter(|word| texts.iter().any(|flag| word.as_bytes().starts_with(flag))) {
            *word = OsString::from_vec(unescape(word.as_bytes()));
        }
    }
    Ok(respelt)
}

/// The spelling of a flag in the help that takes the fewest edits to reach.
fn nearest(command: &Command, flag: &str) -> String {
    let typed = flag.trim_start_matches('-').replace('_', "-").to_lowercase();
    let shown = command.get_arguments().filter(|arg| !arg.is_positional() && !arg.is_hide_set());
    let names = shown.flat_map(|arg| [long_name(arg)].into_iter().chain(arg.get_all_aliases().unwrap_or_default()));
    let name = names.min_by_key(|name| (!name.starts_with(&typed), edit_distance(&typed, name))).unwrap_or("help");
    format!("{}{name}", if name.len() > 3 { "--" } else { "-" })
}

fn edit_distance(from: &str, to: &str) -> usize {
    let mut row: Vec<usize> = (0..=to.len()).collect();
    for (done, old) in from.bytes().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], done + 1);
        for (at, new) in to.bytes().enumerate() {
            let fewest = (diagonal + usize::from(old != new)).min(row[at] + 1).min(row[at + 1] + 1);
            diagonal = std::mem::replace(&mut row[at + 1], fewest);
        }
    }
    row[to.len()]
}

fn long_name(arg: &Arg) -> &str {
    arg.get_long().expect("every flag has a long name")
}

fn find<'a>(command: &'a Command, flag: &str) -> Option<&'a Arg> {
    let name = flag.strip_prefix("--").or(flag.strip_prefix('-'))?.replace('_', "-");
    let name = name.as_str();
    command.get_arguments().filter(|arg| !arg.is_positional()).find(|arg| {
        let short = arg.get_short().is_some_and(|short| flag == format!("-{short}"));
        short || long_name(arg) == name || arg.get_all_aliases().is_some_and(|aliases| aliases.contains(&name))
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn respelt(line: &str) -> Result<String, Error> {
        let words = respell(crate::cli::Cli::command(), format!("pudu|{line}").split('|').map(OsString::from))?;
        Ok(words[1..].join("|".as_ref()).into_string().unwrap())
    }

    #[test]
    fn flags_are_rewritten_and_values_never() {
        for (line, expected) in [
            ("-ngl|99|-no-cnv|-tb=4", "--gpu-layers=99|--no-conversation|--threads-batch=4"),
            (
                "-p|-ngl|-sys|--|-r|- item|-n|-1",
                "--prompt=-ngl|--system-prompt=--|--reverse-prompt=- item|--predict=-1",
            ),
            ("--prompt=-hf=x|-p|=|-p||-n64", "--prompt=-hf=x|--prompt==|--prompt=|-n64"),
            ("-fa|-p|bench|-fa|on", "--flash-attn|--prompt=bench|--flash-attn=on"),
            ("--top_p|1|-p|a\\n|-e", "--top-p=1|--prompt=a\n|--escape"),
            ("-e|-p|a\\n|--no-escape", "--escape|--prompt=a\\n|--no-escape"),
            ("bench|-p|512|-r|3|-q", "bench|--prompt-tokens=512|--runs=3|--quiet"),
            ("--lora-scaled|a|-0.5|--lora_scaled|b:2|-n|1", "--lora-scaled=a:-0.5|--lora-scaled=b:2|--predict=1"),
            ("convert|-o|-ngl|--|-hf", "convert|--output=-ngl|--|-hf"),
        ] {
            assert_eq!(respelt(line).unwrap(), expected);
        }
    }

    #[test]
    fn an_unknown_flag_is_not_read_as_a_known_one_with_a_value() {
        for flag in ["-rpc", "-fit", "-sp", "-mu", "--mirostat", "--dry_base"] {
            assert!(respelt(flag).unwrap_err().to_string().contains(&format!("{flag} is not a flag")));
        }
        for (typed, nearest) in [("--tempp", "--temp"), ("--repeat_penality", "--repeat-penalty"), ("-ngll", "-ngl")] {
            assert!(respelt(&format!("{typed}|2")).unwrap_err().to_string().ends_with(&format!("is {nearest}\n")));
        }
        assert!(respelt("-p|two|words").unwrap_err().to_string().contains("words belongs to no flag"));
    }
}
