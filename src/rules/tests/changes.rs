use super::Value::{Null, Unchanged};
use super::*;

/// Changes a table `(id, slug, role)` whose first columns, so many of them, are its replica identity.
fn keys(rule: &Rule, identity: usize, change: Change) -> Vec<String> {
    let columns = ["id", "slug", "role"].into_iter().enumerate();
    let columns: Vec<_> = columns.map(|(at, name)| Column { name, ty: TEXT, in_identity: at < identity }).collect();
    Outcome::of(std::slice::from_ref(rule), &columns, change).shown()
}

fn row<'a>(id: &'a str, slug: &'a str, role: &'a str) -> [Value<'a>; 3] {
    [id, slug, role].map(text)
}

fn update<'r, 'a>(old: &'r [Value<'a>], new: &'r [Value<'a>]) -> Change<'r, 'a> {
    Change::Update { old: Some(old).filter(|old| !old.is_empty()), new }
}

fn when(template: &str, column: &str, any_of: &[Wanted]) -> Rule {
    Rule { when: vec![Condition { column: column.into(), any_of: any_of.to_vec() }], ..rule(template) }
}

fn value(text: &str) -> Wanted {
    Wanted::Value(text.into())
}

#[test]
fn an_update_gives_the_old_and_the_new_key_once_each() {
    let (old, new) = (row("1", "a", "x"), row("1", "b", "X"));
    assert_eq!(keys(&rule("k:{slug}"), 3, update(&old, &new)), ["k:a", "k:b"]);
    assert_eq!(keys(&rule("k:{role|lower}"), 3, update(&old, &new)), ["k:x"]);
    assert_eq!(keys(&rule("k:{id}"), 3, update(&old, &new)), ["k:1"]);
    assert_eq!(keys(&rule("k:{id}"), 1, update(&[], &new)), ["k:1"]);
    assert_eq!(keys(&rule("k:{slug}"), 3, update(&[text("1"), Null, Null], &new)), ["k:b"]);
}

#[test]
fn an_old_value_outside_the_identity_is_unknowable_and_never_null() {
    let (key_only, new) = ([text("1"), Null, Null], row("2", "b", "x"));
    let by_slug = rule("k:{slug|default:none}");
    assert_eq!(keys(&by_slug, 1, Change::Insert { new: &new }), ["k:b"]);
    assert_eq!(keys(&by_slug, 1, update(&[], &new)), ["k:b", "?"]);
    assert_eq!(keys(&by_slug, 1, update(&key_only, &new)), ["k:b", "?"]);
    assert_eq!(keys(&by_slug, 1, Change::Delete { old: &key_only }), ["?"]);
    assert_eq!(keys(&by_slug, 3, Change::Delete { old: &key_only }), ["k:none"]);
    assert_eq!(keys(&rule("k:{dropped}"), 3, Change::Insert { new: &new }), ["?"]);
    assert_eq!(keys(&by_slug, 3, Change::Insert { new: &new[..1] }), ["?"]);
}

#[test]
fn unchanged_toast_comes_from_the_old_row() {
    let (rule, new) = (rule("k:{id}:{slug}"), [text("2"), Unchanged, Null]);
    assert_eq!(keys(&rule, 2, update(&row("1", "a", "x"), &new)), ["k:1:a", "k:2:a"]);
    assert_eq!(keys(&rule, 1, update(&[text("1"), Null, Null], &new)), ["?"]);
    assert_eq!(keys(&rule, 2, update(&[], &new)), ["?"]);
}

#[test]
fn on_picks_the_kinds_of_change() {
    let rule = Rule { on: Events { insert: true, update: false, delete: false }, ..rule("k:{slug}") };
    let row = row("1", "a", "x");
    assert!(!rule.needs_old_values());
    assert_eq!(keys(&rule, 1, Change::Insert { new: &row }), ["k:a"]);
    assert!(keys(&rule, 1, update(&[], &row)).is_empty() && keys(&rule, 1, Change::Delete { old: &row }).is_empty());
}

#[test]
fn changed_skips_an_update_only_when_it_is_known_to_change_nothing() {
    let watching = |column: &str, rule| Rule { changed: Some(vec![column.into()]), ..rule };
    let (rule, old) = (watching("slug", rule("k:{id}")), row("1", "a", "x"));
    assert!(keys(&rule, 3, update(&old, &row("1", "a", "y"))).is_empty());
    assert!(keys(&rule, 2, update(&[], &old)).is_empty());
    assert!(keys(&rule, 1, update(&[], &[text("1"), Unchanged, Null])).is_empty());
    assert_eq!(keys(&rule, 3, update(&old, &row("1", "b", "x"))), ["k:1"]);
    assert_eq!(keys(&rule, 3, update(&old, &row("2", "a", "x"))), ["k:1", "k:2"]);
    assert_eq!(keys(&rule, 1, update(&[], &old)), ["k:1"]);
    assert_eq!(keys(&rule, 3, Change::Delete { old: &old }), ["k:1"]);
    assert_eq!(keys(&watching("dropped", rule), 3, update(&old, &old)), ["k:1"]);
    let staff = watching("slug", when("staff", "role", &[value("x")]));
    assert_eq!(keys(&staff, 3, update(&old, &row("1", "a", "y"))), ["staff"]);
}

#[test]
fn when_holds_if_either_row_matches_or_is_unknown() {
    let staff = when("staff", "role", &[value("admin"), value("owner")]);
    let (admin, guest) = (row("1", "a", "admin"), row("1", "a", "guest"));
    assert_eq!(keys(&staff, 3, update(&admin, &guest)), ["staff"]);
    assert_eq!(keys(&staff, 3, update(&guest, &admin)), ["staff"]);
    assert!(keys(&staff, 3, update(&guest, &guest)).is_empty());
    assert!(keys(&staff, 1, Change::Insert { new: &guest }).is_empty());
    assert_eq!(keys(&staff, 1, update(&[], &guest)), ["staff"]);
    assert_eq!(keys(&staff, 1, Change::Delete { old: &[text("1"), Null, Null] }), ["staff"]);
    assert!(keys(&staff, 3, Change::Delete { old: &[text("1"), Null, Null] }).is_empty());
    assert_eq!(keys(&when("staff", "dropped", &[Wanted::Null]), 3, Change::Insert { new: &guest }), ["staff"]);
}

#[test]
fn when_reads_its_values_by_the_columns_type() {
    let uuid = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11";
    for (ty, wanted, matching, other) in [
        (BOOL, value("true"), text("t"), text("f")),
        (BOOL, value("0"), text("f"), text("t")),
        (NUMERIC, value("10"), text("10.00"), text("10.01")),
        (NUMERIC, value("nan"), text("NaN"), text("0")),
        (INT, value("007"), text("7"), text("70")),
        (CHAR, value("us "), text("us   "), text("usa  ")),
        (TEXT, value("10"), text("10"), text("10.0")),
        (scalar(20_000), value("Été"), text("éTÉ"), text("ete")),
        (UUID, value(&uuid.to_uppercase()), text(uuid), Null),
        (TEXT, Wanted::Null, Null, text("")),
        (TEXT, Wanted::NotNull, text(""), Null),
    ] {
        let (rules, columns) = ([when("k", "c", &[wanted])], [Column { name: "c", ty, in_identity: true }]);
        let count = |value| Outcome::of(&rules, &columns, Change::Insert { new: &[value] }).keys.len();
        assert_eq!((count(matching), count(other), rules[0].misfit("c", ty)), (1, 0, None), "{:?}", rules[0].when);
    }
}

#[test]
fn a_when_value_that_the_type_cannot_have_is_a_misfit_and_rules_out_nothing() {
    for (ty, wanted) in [(BOOL, "maybe"), (INT, "1.5"), (TIMESTAMPTZ, "2024-01-01T00:00:00Z"), (array(TEXT), "tag")] {
        let (rules, columns) = ([when("k", "c", &[value(wanted)])], [Column { name: "c", ty, in_identity: true }]);
        assert!(rules[0].misfit("c", ty).unwrap().contains("can never match"));
        assert_eq!(Outcome::of(&rules, &columns, Change::Insert { new: &[text("1")] }).shown(), ["k"]);
    }
}

#[test]
fn a_digest_follows_what_a_rule_deletes_and_is_the_same_in_every_release() {
    let plain = rule("user:{id}");
    let all =
        |values: [&str; 2]| Rule { changed: Some(vec!["n".into()]), ..when("user:{id}", "role", &values.map(value)) };
    assert_eq!((&*plain.digest(), &*all(["a", "b"]).digest()), ("d2f95c280cd1bb72", "13e151a7ec33c576"));
    assert_eq!(all(["b", "a"]).digest(), all(["a", "b"]).digest());
    assert_eq!(Rule { regions: Some(vec!["us".into()]), span: 5..9, ..plain.clone() }.digest(), plain.digest());
    for other in [
        rule("users:{id}"),
        Rule { on: Events { delete: false, ..plain.on }, ..plain.clone() },
        Rule { changed: Some(Vec::new()), ..plain.clone() },
        when("user:{id}", "role", &[Wanted::Null]),
    ] {
        assert_ne!(other.digest(), plain.digest());
    }
}
