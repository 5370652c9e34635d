//! Bytes from hex as people paste it: out of logs, dump programs, source code and chat.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};

/// Far more than any structure, and little enough to answer at once.
pub const MAX_BYTES: usize = 64 << 10;

/// No dump that has a text column has more words on a line.
const WIDEST_ROW: usize = 64;

/// The hex of one line.
struct Row<'a> {
    line: usize,
    offset: Option<usize>,
    words: Vec<&'a str>,
    /// The words before the hex. With any, this may be a sentence that happens to end in a number.
    prose: Vec<&'a str>,
}

impl Row<'_> {
    /// The letters of the last word of prose, without its index: the lines of one dump agree in that.
    fn label(&self) -> String {
        let name = self.prose.last().and_then(|word| word.split('[').next()).unwrap_or_default();
        name.chars().filter(|letter| letter.is_alphabetic()).collect()
    }

    /// As in `word[0c]:`.
    fn index(&self) -> Option<&str> {
        digits(self.prose.last()?.split_once('[')?.1.split_once(']')?.0)
    }
}

/// The digits of a word that is all hex.
pub(super) fn digits(word: &str) -> Option<&str> {
    let bare = word.strip_prefix("0x").or(word.strip_prefix("0X")).unwrap_or(word);
    (!bare.is_empty() && bare.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(bare)
}

fn number(word: &str) -> Option<usize> {
    usize::from_str_radix(digits(word)?, 16).ok()
}

fn is_separator(letter: char) -> bool {
    letter.is_whitespace() || ",;\"'`{}\u{200b}\u{feff}“”‘’".contains(letter)
}

/// Whether `rest` is what `xxd` or the kernel prints beside `words`: the same bytes as text.
fn is_text_column(words: &[&str], rest: &str) -> bool {
    let bytes = hex::decode(words.concat()).unwrap_or_default();
    let shown = bytes.iter().map(|&byte| if (0x20..0x7f).contains(&byte) { char::from(byte) } else { '.' });
    shown.filter(|&letter| !is_separator(letter)).eq(rest.chars().filter(|&letter| !is_separator(letter)))
}

fn parse_line(line: usize, text: &str) -> Result<Option<Row<'_>>> {
    let tokens: Vec<&str> = text.split(is_separator).filter(|token| !token.is_empty()).collect();
    let width = |at: usize| tokens.get(at).and_then(|token| digits(token)).map_or(0, str::len);
    let labelled = (0..tokens.len())
        .find(|&at| tokens[at].strip_suffix(':').and_then(number).is_some() && width(at + 1) > 0);
    ensure!(
        (width(0), width(1)) != (7, 4),
        "line {line} looks like plain `hexdump` or `od -x`, which swap each pair of bytes; use `hexdump -C` or `xxd`"
    );
    // `hexdump -C` and `od` put no colon after the offset.
    let Some(at) = (width(0) >= 6 && width(1) == 2).then_some(0).or(labelled) else {
        return parse_plain(line, &tokens);
    };
    let mut words: Vec<&str> = Vec::new();
    for token in &tokens[at + 1..] {
        let start = token.as_ptr().addr() - text.as_ptr().addr();
        let (before, rest) = text.split_at(start);
        // The text may start with a quote or a comma, which is then part of the gap.
        let gap = &before[before.trim_end_matches(is_separator).len()..];
        let may_be_text = words.len() <= WIDEST_ROW
            && (gap.contains("  ") || digits(token).is_none() || words.concat().len() >= 32);
        if token.starts_with(['|', '>']) || may_be_text && is_text_column(&words, rest) {
            break;
        }
        let Some(word) = digits(token) else { bail!("line {line}: {token:?} is not hex") };
        words.push(word);
    }
    Ok(Some(Row { line, offset: number(tokens[at].trim_end_matches(':')), words, prose: Vec::new() }))
}

/// A line without an offset: the hex is at its end.
fn parse_plain<'a>(line: usize, tokens: &[&'a str]) -> Result<Option<Row<'a>>> {
    let start = tokens.iter().rposition(|token| digits(token).is_none()).map_or(0, |last| last + 1);
    let (prose, words) = (&tokens[..start], tokens[start..].iter().filter_map(|token| digits(token)));
    // A slip of the hand in a run of words must not pass for a log's prefix.
    for (at, token) in prose.iter().enumerate().filter(|(_, token)| digits(token).is_none()) {
        let mut neighbours = [at.wrapping_sub(1), at + 1].into_iter().filter_map(|near| tokens.get(near));
        let is_like_hex = token.chars().all(char::is_alphanumeric)
            && 2 * token.chars().filter(char::is_ascii_digit).count() >= token.len();
        let is_in_run = neighbours.any(|near| digits(near).is_some() && near.len() == token.len());
        ensure!(!(is_like_hex && (is_in_run || tokens.len() == 1)), "line {line}: {token:?} is not hex");
    }
    let words: Vec<_> = words.collect();
    Ok((!words.is_empty()).then_some(Row { line, offset: None, words, prose: prose.to_vec() }))
}

/// `mstdump` prints an address and a value on each line.
fn drop_address_column(rows: &mut [Row<'_>]) {
    let address =
        |row: &Row<'_>| number(row.words[0]).filter(|_| row.words.len() == 2 && row.offset.is_none());
    let first = rows.first().and_then(address);
    let counts_up = |(index, row)| {
        first.is_some() && address(row) == first.and_then(|first| first.checked_add(4 * index))
    };
    if rows.len() >= 3 && rows.iter().enumerate().all(counts_up) {
        rows.iter_mut().for_each(|row| _ = row.words.remove(0));
    }
}

/// Leaves out a sentence that ends in one number, where most of the hex is in lines of another form.
fn drop_sentences(rows: &mut Vec<Row<'_>>) -> Result<()> {
    let mut words_by_label = HashMap::<_, usize>::new();
    rows.iter().for_each(|row| *words_by_label.entry(row.label()).or_default() += row.words.len());
    let total: usize = words_by_label.values().sum();
    let Some((usual, _)) = words_by_label.into_iter().find(|&(_, words)| 2 * words > total) else {
        return Ok(());
    };
    let is_odd = |row: &Row<'_>| row.words.len() == 1 && ![&*usual, ""].contains(&&*row.label());
    let width = rows.iter().find(|row| !is_odd(row)).and_then(|row| row.words.first()).map(|word| word.len());
    if let Some(row) =
        rows.iter().find(|row| is_odd(row) && row.prose.len() < 3 && Some(row.words[0].len()) == width)
    {
        bail!(
            "line {}: {} may or may not belong to the rest; remove the line, or its label",
            row.line,
            row.words[0]
        );
    }
    rows.retain(|row| !is_odd(row));
    Ok(())
}

/// Indices must count evenly, in hex or in decimal.
fn check_indices(rows: &[Row<'_>]) -> Result<()> {
    let first_gap = |radix| {
        let indices = rows
            .iter()
            .map(|row| i64::from_str_radix(row.index()?, radix).ok().map(|index| (index, row.line)));
        let indices: Vec<_> = indices.collect::<Option<_>>()?;
        let steps = || indices.windows(2).map(|pair| (pair[1].0 - pair[0].0, pair[1].1));
        let least = steps().map(|(step, _)| step.abs()).min();
        Some(steps().find(|&(step, _)| Some(step) != least).map(|(_, line)| line))
    };
    match [first_gap(16), first_gap(10)] {
        [Some(Some(line)), None | Some(Some(_))] => {
            bail!("line {line} has the wrong index; a line is missing, repeated or out of order")
        }
        _ => Ok(()),
    }
}

/// Words are big-endian. `word_bytes` says how wide they are when their leading zeroes are missing.
pub fn parse(text: &str, word_bytes: Option<usize>) -> Result<Vec<u8>> {
    let (mut rows, mut stars, mut words) = (Vec::new(), Vec::new(), 0);
    for (line, text) in (1..).zip(crate::text::lines(text)) {
        ensure!(text.len() <= 4 * MAX_BYTES, "line {line} is longer than any structure");
        // Mail quotes with `>`.
        match text.trim_start_matches(|letter: char| letter == '>' || letter.is_whitespace()).trim_end() {
            "*" => stars.push(rows.len()),
            text => rows.extend(parse_line(line, text)?.inspect(|row| words += row.words.len())),
        }
        ensure!(words <= 2 * MAX_BYTES, "the input has more than {MAX_BYTES} bytes");
    }
    drop_address_column(&mut rows);
    let has_offsets = rows.iter().any(|row| row.offset.is_some());
    if !has_offsets && stars.is_empty() {
        drop_sentences(&mut rows)?;
        check_indices(&rows)?;
    }
    // `hexdump -C` ends with the length.
    if let Some(last) =
        rows.last_mut().filter(|last| has_offsets && last.offset.is_none() && last.prose.is_empty())
        && let [length] = last.words[..]
    {
        (last.offset, last.words) = (number(length), Vec::new());
    }
    let longest = rows.iter().max_by_key(|row| (row.offset.is_some(), row.words.concat().len()));
    let Some(width) = longest.and_then(|row| row.words.first()).map(|word| word.len()) else {
        bail!("there is no hex in the input");
    };

    let (mut bytes, mut previous) = (Vec::new(), Vec::new());
    let base = rows.iter().find_map(|row| row.offset).unwrap_or(0);
    for (index, Row { line, offset, words, prose }) in rows.iter().enumerate() {
        if !prose.is_empty() && (has_offsets || word_bytes.is_none() && words[0].len() != width) {
            continue;
        }
        if let Some(offset) = offset {
            let wanted = offset.wrapping_sub(base);
            if stars.contains(&index) && wanted <= MAX_BYTES {
                let missing = wanted.saturating_sub(bytes.len());
                bytes.extend(previous.iter().cycle().take(missing));
            }
            ensure!(
                wanted == bytes.len(),
                "line {line} has offset {offset:#x}, but {:#x} comes next; a line is missing, repeated or cut short",
                base.wrapping_add(bytes.len())
            );
        }
        previous.clear();
        for (nth, word) in words.iter().enumerate() {
            // A dump's last word may be short, and so may the last line of one long run of digits.
            let may_be_short = nth + 1 == words.len() && (offset.is_some() || width > 16);
            let padded =
                word_bytes.map_or_else(|| (*word).to_owned(), |bytes| format!("{word:0>0$}", 2 * bytes));
            match word_bytes {
                Some(bytes) => {
                    ensure!(padded.len() == 2 * bytes, "line {line}: {word} is wider than {bytes} bytes")
                }
                None => ensure!(
                    word.len() % 2 == 0 && (word.len() == width || may_be_short && word.len() < width),
                    "line {line}: {word} has {} digits where others have {}, so its size is ambiguous; \
                     restore its leading zeroes, or give --word-bytes",
                    word.len(),
                    width.next_multiple_of(2)
                ),
            }
            previous.extend(hex::decode(padded)?);
        }
        bytes.extend(&previous);
        ensure!(bytes.len() <= MAX_BYTES, "the input has more than {MAX_BYTES} bytes");
    }
    ensure!(
        !stars.contains(&rows.len()),
        "the input ends with `*`, so its length is unknown; paste the last line too"
    );
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn text_column(row: &[u8]) -> String {
        row.iter().map(|&byte| if (0x20..0x7f).contains(&byte) { char::from(byte) } else { '.' }).collect()
    }

    fn words(row: &[u8], size: usize, between: &str) -> String {
        row.chunks(size).map(hex::encode).collect::<Vec<_>>().join(between)
    }

    #[test]
    fn a_text_column_that_starts_with_a_quote_is_no_data() {
        assert_eq!(parse("00000000: 2730 30    '00", None).unwrap(), b"'00");
        assert_eq!(parse("00000000: 6030 2000  `0 .", None).unwrap(), b"`0 \0");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Bytes that are hex digits or colons make the text column look most like data.
        #[test]
        fn every_format_gives_the_same_bytes(
            dwords in prop::collection::vec(prop::array::uniform4(prop_oneof![any::<u8>(), 0x30_u8..0x3b]), 1..20),
        ) {
            let bytes = dwords.concat();
            let formats: [fn(usize, &[u8]) -> String; 7] = [
                |at, row| format!("{at:08x}: {:39}  {}\n", words(row, 2, " "), text_column(row)),
                |at, row| format!("{at:08x}  {:48}  |{}|\r\n", words(row, 1, " "), text_column(row)),
                |at, row| format!("[   1.5] mlx4: {at:08x}: {:47}  {}\n", words(row, 1, " "), text_column(row)),
                |_, row| format!("Dec 25 10:00:00 host kernel: mlx4_core 0000:03:00.0: CQE contents {}\n", words(row, 4, " ")),
                |_, row| format!("> 0X{},\n", words(row, 4, ", 0x").to_uppercase()),
                |at, row| format!("{at:02x}: {}\n", words(row, 4, " ")),
                |_, row| format!("{}\r", words(row, 1, "\u{a0}")),
            ];
            for format in formats {
                let text: String = bytes.chunks(16).enumerate().map(|(nth, row)| format(16 * nth, row)).collect();
                prop_assert_eq!(parse(&text, None).map_err(|error| error.to_string()), Ok(bytes.clone()), "{}", text);
            }
        }

        #[test]
        fn no_text_panics(text in "([0-9a-fx]{1,17}:?|[ *|>\n\r]{1,2}|é|\\[){0,40}", width in prop::option::of(1_usize..9)) {
            prop_assert!(parse(&text, width).map_or(0, |bytes| bytes.len()) <= MAX_BYTES);
        }
    }
}
