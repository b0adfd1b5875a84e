// This module describes the comments, strings, numbers and keywords of each language for highlight.js.
//
// The patterns for comments and strings also match when the closing delimiter is missing. Code that is
// still streaming then keeps its colors, and no pattern scans far only to fail, which would take
// quadratic time. In these patterns `[^]` is any character, and `$(?![^])` is the end of the whole text.

const HASH_COMMENT = /#.*/;
const SPACED_HASH_COMMENT = /(?<!\S)#.*/; // This skips the # in `$#` or in a URL.
const SLASH_COMMENT = /\/\/.*/;
const DASH_COMMENT = /--.*/;
const BLOCK_COMMENT = /\/\*[^]*?(?:\*\/|$(?![^]))/;
const MARKUP_COMMENT = /<!--[^]*?(?:-->|$(?![^]))/;

const DOUBLE_QUOTED = /"(?:\\[^]|[^"\\\n])*"?/;
const SINGLE_QUOTED = /'(?:\\[^]|[^'\\\n])*'?/;
const SINGLE_QUOTED_AFTER_SPACE = /(?<!\w)'[^'\n]*'?/; // This skips an apostrophe.
const TRIPLE_QUOTED = /"""[^]*?(?:"""|$(?![^]))|'''[^]*?(?:'''|$(?![^]))/;
const BACKTICKED = /`(?:\\[^]|[^`\\])*`?/;
const CHARACTER = /'(?:\\.\w{0,8}|[^'\\\n])'/; // This skips a Rust lifetime.
const QUOTED = [DOUBLE_QUOTED, SINGLE_QUOTED];

const NUMBER = /\d\w*(?:\.\d\w*)?/;
const WORD = /[\p{L}_$][\p{L}\p{N}_$]*/u;
const DASHED_WORD = /[\p{L}_.\-][\p{L}\p{N}_.\-]*/u;

const grammars = new Map();

// `names` are the labels of a code fence. `rules` are tried in their order, and numbers after them.
function define(names, { keywords = "", ignoresCase = false, word = WORD, ...rules }) {
  const grammar = {
    rules: { ...rules, number: [NUMBER], word: [word] },
    keywords: new Set(keywords.split(/\s+/)),
    ignoresCase,
  };
  for (const name of names.split(" ")) grammars.set(name, grammar);
}

export function grammarFor(language) {
  return grammars.get(language.toLowerCase());
}

const C_COMMENTS = [SLASH_COMMENT, BLOCK_COMMENT];
const C_CONTROL = "if else for while do switch case default break continue return true false";
const EXCEPTIONS = "try catch finally throw";

define("python py python3", {
  comment: [HASH_COMMENT],
  string: [TRIPLE_QUOTED, ...QUOTED],
  keywords: `def class lambda return yield if elif else for while break continue pass try except finally raise
    assert with as import from global nonlocal del async await and or not in is True False None`,
});

define("javascript js jsx mjs typescript ts tsx", {
  comment: C_COMMENTS,
  string: [...QUOTED, BACKTICKED],
  keywords: `${C_CONTROL} ${EXCEPTIONS} function class extends implements interface enum const let var new delete
    this super static async await yield import export from as of in typeof instanceof void null undefined`,
});

define("c h cpp c++ cc hpp cuda", {
  comment: C_COMMENTS,
  string: [DOUBLE_QUOTED, CHARACTER],
  keyword: [/^#\w+/],
  keywords: `${C_CONTROL} ${EXCEPTIONS} void bool char short int long float double signed unsigned auto const
    constexpr static extern inline struct union enum class typedef template typename namespace using public
    protected private virtual new delete this sizeof goto nullptr NULL`,
});

define("java csharp cs c# kotlin kt scala swift dart", {
  comment: C_COMMENTS,
  string: [TRIPLE_QUOTED, ...QUOTED],
  keywords: `${C_CONTROL} ${EXCEPTIONS} throws foreach in when guard void boolean bool byte char short int long
    float double var val let const final static class struct enum interface extends implements override abstract
    public protected private fun func def new this super package namespace import using async await null nil`,
});

define("go golang", {
  comment: C_COMMENTS,
  string: [DOUBLE_QUOTED, CHARACTER, BACKTICKED],
  keywords: `${C_CONTROL} package import func type struct interface map chan var const range go defer select nil`,
});

define("rust rs", {
  comment: C_COMMENTS,
  string: [DOUBLE_QUOTED, CHARACTER],
  keywords: `fn let mut const static struct enum trait impl type where dyn pub mod use crate self Self as ref move
    if else match for in while loop break continue return async await unsafe true false`,
});

define("php", {
  comment: [...C_COMMENTS, HASH_COMMENT],
  string: QUOTED,
  keywords: `${C_CONTROL} ${EXCEPTIONS} elseif foreach as function class extends new public protected private
    static const namespace use echo require include null`,
});

define("ruby rb", {
  comment: [HASH_COMMENT],
  string: QUOTED,
  keywords: `def class module do end if elsif else unless case when then for in while until break next return
    yield begin rescue ensure and or not self true false nil`,
});

define("bash sh shell zsh console", {
  comment: [SPACED_HASH_COMMENT],
  string: [DOUBLE_QUOTED, SINGLE_QUOTED_AFTER_SPACE],
  name: [/\$\w+/, /\$\{[^}\n]*\}?/],
  word: DASHED_WORD,
  keywords: "if then elif else fi for in while until do done case esac function return export local sudo cd echo",
});

define("dockerfile docker", {
  comment: [SPACED_HASH_COMMENT],
  string: [DOUBLE_QUOTED],
  keyword: [/^[A-Z]+/],
  word: DASHED_WORD,
});

define("sql mysql postgresql sqlite", {
  comment: [DASH_COMMENT, BLOCK_COMMENT],
  string: QUOTED,
  ignoresCase: true,
  keywords: `select distinct from where group order by having limit offset asc desc join inner outer left right on
    as union with insert into values update set delete create alter drop table index view primary foreign key
    references unique default and or not in is like between exists case when then else end null true false`,
});

define("json jsonc jsonl", {
  comment: C_COMMENTS,
  string: [DOUBLE_QUOTED],
  keywords: "true false null",
});

define("yaml yml toml ini", {
  comment: [SPACED_HASH_COMMENT],
  string: [DOUBLE_QUOTED, SINGLE_QUOTED_AFTER_SPACE],
  name: [/(?<![\w.\-])[A-Za-z_][\w.\-]*(?=:\s| ?=)/],
  word: DASHED_WORD,
  keywords: "true false null",
});

define("html xml svg", {
  comment: [MARKUP_COMMENT],
  string: [/(?<==)"[^"\n]*"?/, /(?<==)'[^'\n]*'?/],
  keyword: [/(?<=<[\/!?]?)[A-Za-z][\w:\-]*/],
});

define("css scss", {
  comment: [BLOCK_COMMENT],
  string: QUOTED,
  keyword: [/@[\w\-]+/],
  name: [/(?<![\w\-])[A-Za-z\-]+(?=: )/],
  word: DASHED_WORD,
});
