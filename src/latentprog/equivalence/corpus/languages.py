"""What each language's syntax tree says about names and returns, as tree-sitter queries.

Captures that the anonymiser reads:

- `@name`: a pattern whose identifiers are defined in the nearest scope, or in `@scope` if the
  match has one. With `@after`, they are visible only past that node.
- `@item`: the name of a function or type, which belongs to the scope around its definition.
- `@global`: a name defined for the whole program.
- `@use`: an identifier, renamed where a definition of it is visible. `@keep` overrules it.
- `@shorthand`: an identifier that is also a member's name, as in `{x}` for `{x: x}`.
- `@function`: the name of a top-level function. `@comment`: text to remove.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import TYPE_CHECKING

from latentprog._extras import needs_extra

if TYPE_CHECKING:
    import tree_sitter

Captures = dict[str, list["tree_sitter.Node"]]


@dataclass(frozen=True)
class Language:
    """One language's grammar, and the parts of it that the study needs."""

    name: str
    comment_marker: str
    scopes: frozenset[str]
    names_query: str
    returns_query: str

    def parse(self, source: bytes) -> "tree_sitter.Node":
        with needs_extra("parsers"):
            import tree_sitter
        return tree_sitter.Parser(self._grammar).parse(source).root_node

    def matches(self, query: str, root: "tree_sitter.Node") -> list[Captures]:
        import tree_sitter

        cursor = tree_sitter.QueryCursor(_compile(self, query))
        return [captures for _, captures in cursor.matches(root)]

    @cached_property
    def _grammar(self) -> "tree_sitter.Language":
        import tree_sitter

        with needs_extra("parsers"):
            return tree_sitter.Language(import_module(f"tree_sitter_{self.name}").language())


@cache
def _compile(language: Language, query: str) -> "tree_sitter.Query":
    import tree_sitter

    return tree_sitter.Query(language._grammar, query)


PYTHON = Language(
    "python",
    "#",
    frozenset({"function_definition", "lambda", "class_definition"}),
    """
    (function_definition name: (_) @item)
    (class_definition name: (_) @item)
    [(parameters) (lambda_parameters)] @name @after
    (assignment left: (_) @name)
    (for_statement left: (_) @name)
    (_ (for_in_clause left: (_) @name)) @scope
    (named_expression name: (_) @name)
    (as_pattern_target) @name
    (aliased_import alias: (_) @name)
    (case_pattern (dotted_name . (identifier) @name .))
    (splat_pattern (identifier) @name)
    (global_statement (identifier) @global)
    (identifier) @use
    (attribute attribute: (_) @keep)
    (keyword_argument name: (_) @keep)
    (aliased_import name: (dotted_name (identifier) @keep))
    (import_from_statement module_name: (dotted_name (identifier) @keep))
    (module (function_definition name: (_) @function))
    (module (decorated_definition (function_definition name: (_) @function)))
    (module (expression_statement (assignment left: (identifier) @function right: (lambda))))
    (comment) @comment
    (expression_statement . (string) .) @comment
    """,
    "(return_statement (_) @value) (lambda body: (_) @value)",
)

JAVASCRIPT = Language(
    "javascript",
    "//",
    frozenset(
        {
            "function_declaration",
            "generator_function_declaration",
            "function_expression",
            "generator_function",
            "arrow_function",
            "method_definition",
        }
    ),
    """
    (function_declaration name: (_) @item)
    (generator_function_declaration name: (_) @item)
    (function_expression name: (_) @name)
    (generator_function name: (_) @name)
    (class_declaration name: (_) @name)
    (variable_declarator name: (_) @name)
    (formal_parameters) @name
    (arrow_function parameter: (_) @name)
    (for_in_statement left: (_) @name)
    (catch_clause parameter: (_) @name)
    (labeled_statement label: (_) @name)
    (assignment_expression left: (identifier) @global)
    [(identifier) (statement_identifier)] @use
    [(shorthand_property_identifier) (shorthand_property_identifier_pattern)] @use @shorthand
    (program (function_declaration name: (_) @function))
    (export_statement (function_declaration name: (_) @function))
    (program (_ (variable_declarator
      name: (identifier) @function value: [(arrow_function) (function_expression)])))
    (comment) @comment
    """,
    "(return_statement (_) @value) (arrow_function body: (expression) @value)",
)

CPP = Language(
    "cpp",
    "//",
    frozenset(
        {
            "function_definition",
            "lambda_expression",
            "compound_statement",
            "for_statement",
            "for_range_loop",
            "field_declaration_list",
        }
    ),
    """
    (function_definition declarator: (_) @item)
    (declaration declarator: (_) @name)
    (parameter_declaration declarator: (_) @name)
    (optional_parameter_declaration declarator: (_) @name)
    (for_range_loop declarator: (_) @name)
    (lambda_capture_initializer left: (_) @name)
    (alias_declaration name: (_) @name)
    (type_definition declarator: (_) @name)
    (type_parameter_declaration (type_identifier) @name)
    (struct_specifier name: (type_identifier) @name body: (_))
    (class_specifier name: (type_identifier) @name body: (_))
    (enum_specifier name: (type_identifier) @name body: (_))
    (labeled_statement label: (_) @global)
    [(identifier) (type_identifier) (namespace_identifier) (statement_identifier)] @use
    (qualified_identifier scope: (_) name: [
      (identifier) @keep (type_identifier) @keep
      (template_type name: (_) @keep) (template_function name: (_) @keep)
      (qualified_identifier scope: [(namespace_identifier) @keep (template_type name: (_) @keep)])])
    (function_definition declarator: (function_declarator declarator: (identifier) @function))
    (comment) @comment
    """,
    "(return_statement (_) @value)",
)

RUST = Language(
    "rust",
    "//",
    frozenset({"function_item", "closure_expression", "block", "match_arm", "declaration_list"}),
    """
    (function_item name: (_) @item)
    (const_item name: (_) @item)
    (static_item name: (_) @item)
    (struct_item name: (_) @item)
    (enum_item name: (_) @item)
    (type_item name: (_) @item)
    (type_parameter name: (_) @global)
    (let_declaration pattern: (_) @name) @after
    (let_condition pattern: (_) @name) @after
    (for_expression pattern: (_) @name value: (_) @after) @scope
    (parameter pattern: (_) @name)
    (closure_parameters) @name
    (match_pattern) @name
    (label) @name
    [(identifier) (type_identifier)] @use
    (shorthand_field_identifier) @use @shorthand
    (shorthand_field_initializer (identifier) @shorthand)
    (scoped_identifier name: (_) @keep)
    (scoped_type_identifier name: (_) @keep)
    (lifetime (identifier) @keep)
    (enum_variant name: (_) @keep)
    (function_signature_item name: (_) @keep)
    (source_file (function_item name: (_) @function))
    [(line_comment) (block_comment)] @comment
    """,
    "(return_expression (_) @value) (function_item return_type: (_) body: (_) @value)",
)

LANGUAGES = {language.name: language for language in (PYTHON, JAVASCRIPT, CPP, RUST)}
_OTHER_SPELLINGS = {"py": "python", "js": "javascript", "c++": "cpp", "rs": "rust"}


def language_name(spelling: str) -> str:
    """The library's name for a language, such as "cpp" for "C++"."""
    lower = spelling.strip().lower()
    return _OTHER_SPELLINGS.get(lower, lower)


def find_language(spelling: str) -> Language:
    """The language of that name, in any usual spelling."""
    if (name := language_name(spelling)) not in LANGUAGES:
        raise ValueError(f"The language must be one of {', '.join(LANGUAGES)}; got {spelling!r}.")
    return LANGUAGES[name]
