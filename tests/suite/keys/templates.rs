use super::Rig;

#[test]
fn every_template_form_deletes_its_keys_and_truncate_purges_them() {
    let rig: Rig = Rig::start(
        "CREATE DOMAIN route AS int[];
         CREATE TABLE t (id int PRIMARY KEY, email text, tags text[], grid bool[], codes char(4)[], doc jsonb, raw json,
                         routes route[]);
         ALTER TABLE t REPLICA IDENTITY FULL",
        r#"[[table]]
        name = "t"
        keys = [
          "mail:{email|trim|lower|default:none}", "url:{email|upper|urlencode}", "md5:{'id={id}'|md5}", "sha1:{id|sha1}",
          "sha256:{id|sha256}", "tag:{tags[]}", "flag:{grid[]}", "code:{codes[]}", "handle:{doc->handle}",
          "sku:{doc->items[]->sku}", "raw:{raw->n}", "hot:{id}:{0..2}", "{'v3','v4'}:t:{id}", "cart:{{{id}}}",
          "last:{doc->items->-2->sku}", "route:{routes[]}",
        ]"#,
    );
    let hashes = rig.pg.column(
        "SELECT 'md5:' || md5('id=7') UNION ALL SELECT 'sha256:' || encode(sha256('7'), 'hex')
         UNION ALL SELECT 'sha1:902ba3cda1883801594b6e1b452790cc53948fda'",
    );
    let mut by_id = vec!["hot:7:0", "hot:7:1", "hot:7:2", "v3:t:7", "v4:t:7", "cart:{7}"];
    by_id.extend(hashes.iter().map(String::as_str));
    let by_value = [
        "mail:éa@x.io",
        "url:%20%C3%89A%40X.IO",
        "tag:a",
        "tag:b, \"c\"\\",
        "tag:NULL",
        "tag:*",
        "flag:true",
        "flag:false",
        "code:ab",
        "handle:z\"ed",
        "sku:1",
        "sku:two",
        "raw:1.50",
        "last:two",
        "route:{1,2}",
    ];
    let foreign = ["hot:7:3", "v5:t:7", "cart:7", "flag:t", "md5:index", "url:a:b", "route:lock"];
    let (of_row, others) = ([&by_id[..], &by_value].concat(), [&foreign[..], &["tag:", "tag:z", "hot:8:0"]].concat());

    rig.deletes(
        r#"INSERT INTO t VALUES (7, ' Éa@x.io', ARRAY['a', 'b, "c"\', NULL, 'NULL', '*'], '[0:1][1:1]={{t},{f}}', '{ab}',
           '{"handle": "z\"ed", "items": [{"sku": 1}, {"sku": "two"}, {}]}', '{"n" : 1.50}',
           '{"{1,2}"}')"#,
        &of_row,
        &[&others[..], &["mail:none"]].concat(),
    );
    let emptied =
        "UPDATE t SET email = NULL, tags = '{new}', grid = NULL, codes = '{}', doc = 'null', raw = NULL, routes = NULL";
    rig.deletes(emptied, &[&of_row[..], &["mail:none", "tag:new"]].concat(), &others);
    rig.deletes("DELETE FROM t", &[&by_id[..], &["mail:none", "tag:new"]].concat(), &by_value);
    rig.deletes("TRUNCATE t", &of_row, &foreign);
}

#[test]
fn on_changed_and_when_save_deletes_only_where_the_old_row_is_known() {
    let rules = r#"keys = [
        { key = "@:new:{id}", on = "insert" },
        { key = "@:title:{id}", changed = ["title"] },
        { key = "@:offers", when = { live = true, price = [10, 20], state = "open", gone = { null = true } } },
    ]"#;
    let rig: Rig = Rig::start(
        "CREATE TYPE state AS ENUM ('open', 'shut');
         CREATE TABLE bare (id int PRIMARY KEY, title text, live bool, price numeric(6,2), state state, gone date);
         CREATE TABLE whole (LIKE bare INCLUDING ALL);
         ALTER TABLE whole REPLICA IDENTITY FULL",
        &["bare", "whole"]
            .map(|table| format!("[[table]]\nname = '{table}'\n{}\n", rules.replace('@', table)))
            .concat(),
    );
    let [new, title, offers] = ["whole:new:1", "whole:title:1", "whole:offers"];
    rig.deletes("INSERT INTO whole VALUES (1, 'a', true, 15, 'open', NULL)", &[new, title], &[offers]);
    rig.deletes("UPDATE whole SET price = 10", &[offers], &[new, title]);
    rig.deletes("UPDATE whole SET gone = now()", &[offers], &[new, title]);
    rig.deletes("UPDATE whole SET title = 'b'", &[title], &[new, offers]);
    rig.deletes("DELETE FROM whole", &[title], &[new, offers]);

    let [new, title, offers] = ["bare:new:1", "bare:title:1", "bare:offers"];
    rig.deletes("INSERT INTO bare VALUES (1, 'a', false, 10, 'open', NULL)", &[new, title], &[offers]);
    rig.deletes("UPDATE bare SET price = 11", &[title, offers], &[new, "bare:title:2"]);
    rig.deletes("DELETE FROM bare", &[title, offers], &[new, "bare:title:2"]);
}

#[test]
fn quoted_mixed_case_and_dotted_names_work() {
    let rig: Rig = Rig::start(
        r#"CREATE SCHEMA "My.Shop";
           CREATE TABLE "My.Shop"."Order ""x"" \'" ("userId" int, userid int, "a.b" text, "c|}" text, "é" text);
           ALTER TABLE "My.Shop"."Order ""x"" \'" REPLICA IDENTITY FULL;
           CREATE TABLE "order" (id int PRIMARY KEY);
           CREATE TABLE "Order" (id int PRIMARY KEY)"#,
        r#"postgres.publication = "Shop's \"Pub\""
        [[table]]
        name = '''"My.Shop"."Order ""x"" \'"'''
        keys = ['o:{userId}:{userid}:{a.b}:{"c|}"}', { key = "e:{é}", when = { "a.b" = "dot" } }]
        [[table]]
        name = "Order"
        keys = ["folded:{id}"]
        [[table]]
        name = '"Order"'
        keys = ["exact:{id}"]"#,
    );
    let odd = r#""My.Shop"."Order ""x"" \'""#;
    rig.deletes(
        &format!("INSERT INTO {odd} VALUES (1, 2, 'dot', 'bar', 'e')"),
        &["o:1:2:dot:bar", "e:e"],
        &["o:2:2:dot:bar"],
    );
    rig.deletes(r#"INSERT INTO "order" VALUES (1)"#, &["folded:1"], &["exact:1"]);
    rig.deletes(r#"INSERT INTO "Order" VALUES (1)"#, &["exact:1"], &["folded:1"]);
    rig.app.run(&["purge", "--table", odd]).ok();
    assert_eq!(rig.regions[0].keys(), ["folded:1"]);
}

#[test]
fn a_key_column_that_is_unchanged_toast_comes_from_the_old_row() {
    let rig: Rig = Rig::start(
        "CREATE TABLE whole (id int PRIMARY KEY, slug text, n int);
         ALTER TABLE whole ALTER slug SET STORAGE EXTERNAL, REPLICA IDENTITY FULL;
         CREATE TABLE keyed (slug text PRIMARY KEY, n int);
         ALTER TABLE keyed ALTER slug SET STORAGE EXTERNAL;
         INSERT INTO whole VALUES (1, repeat('s', 2500), 0);
         INSERT INTO keyed VALUES (repeat('s', 2500), 0)",
        "[[table]]\nname = 'whole'\nkeys = ['whole:{id}:{slug}']\n[[table]]\nname = 'keyed'\nkeys = ['keyed:{slug}']",
    );
    let toasted =
        "SELECT count(*) FROM pg_class WHERE relname IN ('whole', 'keyed') AND pg_relation_size(reltoastrelid) > 0";
    assert_eq!(rig.pg.one(toasted), "2");
    let [first, second, keyed] = ["whole:1", "whole:2", "keyed"].map(|head| format!("{head}:{}", "s".repeat(2500)));
    // A purge would take the other keys as well.
    rig.deletes("UPDATE whole SET n = 1", &[&first], &["whole:1:other"]);
    rig.deletes("UPDATE whole SET id = 2", &[&first, &second], &["whole:1:other"]);
    rig.deletes("UPDATE keyed SET n = 1", &[&keyed], &["keyed:other"]);
}

#[test]
fn every_kind_of_pgoutput_message_is_decoded() {
    let rig: Rig = Rig::start(crate::support::ITEM_TABLE, crate::support::ITEM_RULE);
    let (stale, kept) = (&["item:1"], &["item:2"]);
    rig.deletes("INSERT INTO item VALUES (1)", stale, kept);
    rig.pg.sql("CREATE TYPE mood AS ENUM ('calm'); ALTER TABLE item ADD mood mood");
    rig.deletes("UPDATE item SET mood = 'calm'", stale, kept);
    rig.pg.sql("SELECT pg_replication_origin_create('elsewhere')");
    let mut replicator = rig.pg.connect();
    replicator.batch_execute("SELECT pg_replication_origin_session_setup('elsewhere')").unwrap();
    let replicated = "SELECT pg_replication_origin_xact_setup('0/1', now()); UPDATE item SET n = 1";
    super::check_deletes(
        &rig.app,
        &rig.regions,
        || replicator.batch_execute(replicated).unwrap(),
        replicated,
        stale,
        kept,
    );
    rig.deletes(
        "SELECT pg_logical_emit_message(true, 'other', 'item:2'), pg_logical_emit_message(false, 'other', 'item:2');
         DELETE FROM item",
        stale,
        kept,
    );
    rig.deletes("TRUNCATE item, noise", &["item:1", "item:2"], &["item:lock"]);
}
