import { Composer, type CST, isAlias, isMap, isScalar, Lexer, type ParsedNode, Parser } from 'yaml';
import { DocumentError, errorAt } from './document';

const MAX_DEPTH = 100;
const TOO_DEEP = `nesting is deeper than the limit of ${MAX_DEPTH}`;

export interface YamlLimits {
  /** The library needs a hundred times the text's size in memory, which could end the process. */
  readonly tokens: number;
  /** How many values and characters all aliases together may stand for. */
  readonly aliasedSize: number;
}

const DEFAULT_LIMITS: YamlLimits = { tokens: 500_000, aliasedSize: 1_000_000 };
/** Envoy leaves out a key with this tag, which gives anchors somewhere to be defined. */
const IGNORE = '!ignore';

/** The library's own messages may quote the text, which may hold a secret. */
const PROBLEMS: Readonly<Record<string, string>> = {
  BAD_DQ_ESCAPE: 'unknown escape; write a backslash as \\\\',
  BAD_INDENT: 'the indentation is wrong, or a bracket is not closed',
  BLOCK_AS_IMPLICIT_KEY: 'the indentation is wrong, or a value with ": " in it needs quotes',
  BAD_SCALAR_START: 'a value that starts with this character needs quotes',
  MISSING_CHAR: 'a quote, colon, comma, dash or space is missing',
  MULTILINE_IMPLICIT_KEY: 'a colon is missing, or the space after it',
  TAB_AS_INDENT: 'YAML must be indented with spaces, not tabs',
  TAG_RESOLVE_FAILED: 'this tag is not supported',
};

/** Pasted text that YAML would read as part of a key, so that the real key goes unnoticed. */
function strayText(line: string): string | undefined {
  if (/^ *\/[/*]/.test(line)) return 'comments in YAML start with "#"';
  if (line.startsWith('```')) return 'remove the Markdown code fence';
  if (/^[ -]*(?:\w+:)?[\u00a0\u2000-\u200b\u202f\u3000]/.test(line)) {
    return 'this line has a no-break or other unusual space where YAML needs a plain one';
  }
  return undefined;
}

/** Applies the limits before the composer, which recurses, sees anything. */
function* tokenize(text: string, maxTokens: number): Generator<CST.Token> {
  const parser = new Parser();
  let count = 0;
  for (const lexeme of new Lexer().lex(text)) {
    if (++count > maxTokens) {
      throw new DocumentError(`is above the limit of ${maxTokens} YAML tokens; write it as JSON`);
    }
    yield* parser.next(lexeme);
    // The stack also holds the document and the scalar being read.
    if (parser.stack.length > MAX_DEPTH + 2) throw errorAt(text, parser.offset, TOO_DEEP);
  }
  yield* parser.end();
}

/** A value, with the size and depth it has once its aliases are expanded. */
interface Built {
  value: unknown;
  size: number;
  depth: number;
}

/** The library's own conversion takes quadratic time in keys and aliases, and allows cycles. */
class ValueBuilder {
  private readonly anchors = new Map<string, Built>();
  private aliasedSize = 0;

  constructor(
    private readonly text: string,
    private readonly maxAliasedSize: number,
  ) {}

  build(node: ParsedNode | null): Built {
    const built: Built = { value: null, size: 1, depth: 0 };
    if (!node) return built;
    if (isAlias(node)) {
      const target = this.anchors.get(node.source);
      if (!target) throw this.error(node, 'this alias has no complete anchor before it');
      this.aliasedSize += target.size;
      if (this.aliasedSize <= this.maxAliasedSize) return target;
      throw this.error(node, `aliases expand past the limit of ${this.maxAliasedSize} characters`);
    }
    const child = (item: ParsedNode | null): unknown => {
      const { value, size, depth } = this.build(item);
      built.size += size;
      built.depth = Math.max(built.depth, depth + 1);
      if (built.depth > MAX_DEPTH) throw this.error(node, TOO_DEEP);
      return value;
    };

    if (isScalar(node)) {
      built.value = node.value;
      built.size += node.source.length;
    } else if (isMap<ParsedNode, ParsedNode | null>(node)) {
      const entries = new Map<string, unknown>();
      const inherited: unknown[] = [];
      for (const { key, value } of node.items) {
        const name = this.keyName(key);
        built.size += name.length;
        if (entries.has(name)) throw this.error(key, 'this key appears twice');
        if (name === '<<') inherited.push(child(value));
        else if (key.tag === IGNORE) child(value);
        else entries.set(name, child(value));
      }
      for (const base of inherited.flat()) {
        if (typeof base !== 'object' || !base || Array.isArray(base)) {
          throw this.error(node, '"<<" can only merge maps');
        }
        for (const [name, value] of Object.entries(base)) {
          if (!entries.has(name)) entries.set(name, value);
        }
      }
      built.value = Object.fromEntries(entries);
    } else {
      built.value = node.items.map(child);
    }
    if (node.anchor) this.anchors.set(node.anchor, built);
    return built;
  }

  private keyName(key: ParsedNode): string {
    if (!isScalar(key)) throw this.error(key, 'a key must be plain text');
    const stray = key.type === 'PLAIN' && strayText(key.source);
    if (stray) throw this.error(key, stray);
    return key.source;
  }

  private error(node: ParsedNode, problem: string): DocumentError {
    return errorAt(this.text, node.range[0], problem);
  }
}

/** Reads one YAML document into JSON values. Aliased values are shared, not copied. */
export function parseYaml(text: string, limits = DEFAULT_LIMITS): unknown {
  const composer = new Composer({
    schema: 'core',
    resolveKnownTags: false,
    uniqueKeys: false,
    customTags: [{ tag: IGNORE, resolve: (name: string) => name }],
  });
  let root: ParsedNode | undefined;
  for (const { errors, warnings, contents } of composer.compose(
    tokenize(text, limits.tokens),
    true,
  )) {
    const fault = errors[0] ?? warnings.find(({ code }) => code === 'TAG_RESOLVE_FAILED');
    if (fault) {
      const [offset] = fault.pos;
      const problem = strayText(text.slice(offset)) ?? PROBLEMS[fault.code];
      throw errorAt(text, offset, problem ?? 'this is not valid YAML');
    }
    // Templates often leave a "---" with nothing after it.
    if (!contents || (isScalar(contents) && contents.value === null)) continue;
    if (root) throw errorAt(text, contents.range[0], 'a second YAML document starts here');
    root = contents;
  }
  if (!root) throw new DocumentError('is empty');
  return new ValueBuilder(text, limits.aliasedSize).build(root).value;
}
