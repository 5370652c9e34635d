//! A log as a run of words, so that it reads the same when mail has wrapped, joined or quoted its lines.

/// The words that are left. A colon is a word of its own.
#[derive(Clone, Copy)]
pub(super) struct Words<'a> {
    pub(super) rest: &'a str,
    /// That of the last word.
    pub(super) line: usize,
}

fn is_gap(letter: char) -> bool {
    letter.is_whitespace() || ",;=()[]<>|\"'`\u{200b}\u{feff}“”‘’".contains(letter)
}

impl<'a> Iterator for Words<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let start = self.rest.trim_start_matches(is_gap);
        self.line += crate::text::lines(&self.rest[..self.rest.len() - start.len()]).count() - 1;
        let end = start.find(|letter| letter == ':' || is_gap(letter)).map_or(start.len(), |end| end.max(1));
        let (word, rest) = start.split_at(end);
        self.rest = rest;
        (end > 0).then_some(word)
    }
}

fn hex(word: &str) -> Option<u32> {
    u32::from_str_radix(super::paste::digits(word)?, 16).ok()
}

impl Words<'_> {
    /// If `pattern` comes next, moves past it and gives its numbers. `%x` is one in hex, `%2` and `%8` have so many
    /// digits, `%d` is decimal, and `*` is any word.
    pub(super) fn scan<const N: usize>(&mut self, pattern: &str) -> Option<[u32; N]> {
        let (mut ahead, mut numbers, mut count) = (*self, [0; N], 0);
        for wanted in pattern.split(' ') {
            let word = ahead.next()?;
            let number = match wanted {
                "%x" => hex(word)?,
                "%2" => hex(word).filter(|_| word.len() == 2)?,
                "%8" => hex(word).filter(|_| word.len() == 8)?,
                "%d" => word.parse().ok()?,
                _ if wanted == "*" || wanted.eq_ignore_ascii_case(word) => continue,
                _ => return None,
            };
            *numbers.get_mut(count)? = number;
            count += 1;
        }
        *self = ahead;
        Some(numbers)
    }

    /// The same for a pattern without numbers.
    pub(super) fn eat(&mut self, pattern: &str) -> bool {
        self.scan::<0>(pattern).is_some()
    }

    /// Up to `most` numbers of one pattern.
    pub(super) fn run(&mut self, pattern: &str, most: usize) -> Vec<u32> {
        std::iter::from_fn(|| self.scan(pattern).map(|[number]| number)).take(most).collect()
    }
}
