use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;
use crate::rules::owned::NeverPurge;

const COLUMNS: [(&str, ColumnType); 9] = [
    ("text", TEXT),
    ("int", INT),
    ("bool", BOOL),
    ("char", CHAR),
    ("numeric", NUMERIC),
    ("uuid", UUID),
    ("time", TIMESTAMPTZ),
    ("ints", array(INT)),
    ("json", JSON),
];

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

/// Short text, rich in what means something to a template, a glob, an expression or a filter.
fn awkward() -> impl Strategy<Value = String> {
    vec(select("aZx7 :{}'\"|,.-*?[]\\^$(%+\n\tÉßΣİ\u{a0}".chars().collect::<Vec<_>>()), 0..5)
        .prop_map(String::from_iter)
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

fn filtered(source: impl Strategy<Value = String>) -> impl Strategy<Value = String> {
    let named = select(&["lower", "upper", "trim", "urlencode", "md5", "sha1", "sha256"][..]).prop_map(String::from);
    let filter = prop_oneof![5 => named, 1 => awkward().prop_map(|text| format!("default:{}", quoted(&text)))];
    (source, vec(filter, 0..3))
        .prop_map(|(source, filters)| format!("{{{}}}", [vec![source], filters].concat().join("|")))
}

fn template() -> impl Strategy<Value = String> {
    let sources =
        ["text", "int", "bool", "char", "numeric", "uuid", "time", "ints", "ints[]", "json->a[]", "8..11", "09..10"];
    let literal = awkward().prop_map(|text| literal(&text).replace('\'', "''"));
    let leaf = prop_oneof![literal, filtered(select(sources.to_vec()).prop_map(String::from))];
    let part = leaf.prop_recursive(2, 6, 2, |part| {
        let nested = vec(part, 0..3).prop_map(|parts| format!("'{}'", parts.concat()));
        filtered(vec(nested, 1..3).prop_map(|nested| nested.join(",")))
    });
    vec(part, 1..4).prop_map(|parts| parts.concat() + "k")
}

fn row() -> impl Strategy<Value = Vec<Option<Vec<u8>>>> {
    let among = |values: &'static [&'static str]| select(values).prop_map(Vec::from).boxed();
    let json = vec(awkward(), 0..3).prop_map(|texts| serde_json::json!({ "a": texts }).to_string().into_bytes());
    let values = [
        prop_oneof![awkward().prop_map(String::into_bytes), vec(any::<u8>(), 0..4)].boxed(),
        any::<i64>().prop_map(|number| number.to_string().into_bytes()).boxed(),
        among(&["t", "f"]),
        awkward().prop_map(|text| format!("{text:6}").into_bytes()).boxed(),
        among(&["0", "-0.50", "120", "NaN", "-Infinity"]),
        among(&["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"]),
        among(&["2024-01-02 03:04:05+00", "0044-03-15 12:00:00.00001+00 BC", "-infinity"]),
        among(&["{}", "{1,NULL}", "[0:0][1:2]={{-3,0}}"]),
        json.boxed(),
    ];
    values.into_iter().map(|value| proptest::option::weighted(0.9, value)).collect::<Vec<_>>()
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn a_purge_owns_every_key_that_its_template_can_produce(
        template in template(),
        prefix in awkward(),
        rows in vec(row(), 3),
    ) {
        let rules = [rule(&template)];
        let types = |name: &str| COLUMNS.iter().filter(|column| column.0 == name).map(|column| column.1).collect();
        let owned = Owned::new(vec![Pattern::of_rule(&rules[0], &prefix, &types)], &[]);
        let glob = NeverPurge::new(str::from_utf8(&owned.glob()).unwrap());
        let columns = COLUMNS.map(|(name, ty)| Column { name, ty, in_identity: true });
        for row in &rows {
            let new: Vec<_> = row.iter().map(|value| value.as_deref().map_or(Value::Null, Value::Text)).collect();
            let outcome = Outcome::of(&rules, &columns, Change::Insert { new: &new });
            prop_assert!(outcome.unknowable.is_empty(), "{:?}", outcome.unknowable);
            for key in outcome.keys {
                let key = [prefix.as_bytes(), &key].concat();
                prop_assert!(owned.owns(&key) && glob.matches(&key), "{}", key.escape_ascii());
            }
        }
    }

    #[test]
    fn any_text_parses_or_is_blamed_on_whole_characters(pieces in vec(prop_oneof![awkward(), template()], 0..4)) {
        let template = pieces.concat();
        match Rule::new(&template) {
            Ok(rule) => prop_assert_eq!(rule.text(), &template),
            Err(error) => prop_assert!(template.get(error.span).is_some()),
        }
    }

    #[test]
    fn any_text_and_any_column_name_can_be_written_in_a_template(before in awkward(), name in awkward(), value in awkward()) {
        let name = name + "c";
        let rules = [rule(&format!("{}{}:k", literal(&before), placeholder(&name)))];
        let columns = [Column { name: &name, ty: TEXT, in_identity: true }];
        let outcome = Outcome::of(&rules, &columns, Change::Insert { new: &[text(&value)] });
        prop_assert_eq!(outcome.shown(), [format!("{before}{value}:k")]);
    }

    #[test]
    fn an_array_gives_back_its_elements(elements in vec(awkward(), 1..5)) {
        let quoted: Vec<_> = elements.iter().map(|text| text.replace('\\', r"\\").replace('"', "\\\"")).collect();
        let outcome = Outcome::of_value("k{c[]}", array(TEXT), text(&format!("{{\"{}\"}}", quoted.join("\",\""))));
        prop_assert_eq!(outcome.keys, elements.iter().map(|text| format!("k{text}").into_bytes()).collect::<Vec<_>>());
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn a_range_owns_its_numbers_and_no_others(from in prop_oneof![Just(0_u32), 0..250_u32], more in 0..1000_u32, width in 1..5_usize) {
        let numbers = from..=from + more;
        let pattern = Pattern::of_rule(&rule(&format!("k{{{from:0width$}..{}}}", numbers.end())), "", &|_| Vec::new());
        for number in 0..1300 {
            prop_assert_eq!(pattern.owns(format!("k{number:0width$}").as_bytes()), numbers.contains(&number));
            let padded_too_far = format!("k0{number:0width$}");
            prop_assert!(!pattern.owns(padded_too_far.as_bytes()));
        }
    }
}
