// Translates the plain part of CEL into rules: an attribute compared with constants, under `&&`, `||`
// and `!`. Any other part of an expression is in doubt.
import { textMatcher, validateRegex } from '../../resources/matchers';
import type { StringMatcher } from '../../resources/model/matchers';
import type { Validation } from '../../resources/validation';
import { type cel, xds } from '../../wire/generated/rbac';
import {
  allOf,
  ANY_TEXT,
  anyOf,
  metadataRule,
  not,
  PATH,
  type Rule,
  type Subject,
  textRule,
  unknown,
} from './rules';

type Expr = cel.expr.Expr;

/** Where `isDefined` fails, CEL gives an error, which is neither true nor false. */
interface Comparison {
  readonly holds: Rule;
  readonly isDefined: Rule;
}

const header = (name: string): Subject => ({ kind: 'header', name });
const ATTRIBUTES = new Map<string, Subject>([
  ['request.path', header(':path')],
  ['request.url_path', PATH],
  ['request.host', header(':authority')],
  ['request.method', header(':method')],
  ['request.referer', header('referer')],
  ['request.useragent', header('user-agent')],
  ['source.address', { kind: 'clientIpAndPort' }],
  ['connection.requested_server_name', { kind: 'serverName' }],
]);
const STRING_METHODS = new Map<string, 'prefix' | 'suffix' | 'contains'>([
  ['startsWith', 'prefix'],
  ['endsWith', 'suffix'],
  ['contains', 'contains'],
]);

/** `bytes` are those of a CelMatcher. */
export function validateCel(bytes: Uint8Array, check: Validation): Rule {
  // The parts that we do not read are reported below, if they matter.
  const unused = /^expr_match\.(cel_expr_|\w+ed_expr)/;
  const { exprMatch } = check.decode(xds.type.matcher.v3.CelMatcher, bytes, { unused });
  if (!exprMatch) check.reject('expr_match', 'is required');
  return evaluatesTo(true, (exprMatch.celExprChecked ?? exprMatch.celExprParsed)?.expr, check);
}

function evaluatesTo(wanted: boolean, expr: Expr | null | undefined, check: Validation): Rule {
  const constant = expr?.constExpr?.boolValue;
  if (constant != null) return constant === wanted;
  const call = expr?.callExpr;
  if (!call) return unknown('expr_match', check);
  const { function: name, args } = call;
  if (name === '!_' && args.length === 1) return evaluatesTo(!wanted, args[0], check);
  if ((name === '_&&_' || name === '_||_') && args.length === 2) {
    const rules = args.map(arg => evaluatesTo(wanted, arg, check));
    return (name === '_&&_') === wanted ? allOf(rules) : anyOf(rules);
  }
  const found = compare(call, check);
  if (!found) return unknown('expr_match', check);
  return wanted === (name !== '_!=_') ? found.holds : allOf([found.isDefined, not(found.holds)]);
}

function compare(call: cel.expr.Expr.Call, check: Validation): Comparison | undefined {
  const { function: name, target, args } = call;
  const operands = target ? [target, ...args] : args;
  const [left, right] = operands;
  if (!left || !right || operands.length > 2) return undefined;
  if (name === '_==_' || name === '_!=_') {
    return isOneOf(left, [right], check) ?? isOneOf(right, [left], check);
  }
  if (name === '@in') {
    return right.listExpr ? isOneOf(left, right.listExpr.elements, check) : isListed(left, right);
  }
  const [subject, value] = [subjectOf(left), right.constExpr?.stringValue];
  if (!subject || value == null) return undefined;
  const kind = STRING_METHODS.get(name);
  if (!kind && name !== 'matches') return undefined;
  const text: StringMatcher = kind
    ? textMatcher(kind, value, false)
    : { kind: 'regex', regex: searchFor(value, check) };
  return { holds: textRule(subject, text, check), isDefined: textRule(subject, ANY_TEXT, check) };
}

/** CEL's `matches` looks anywhere in the text. The first check keeps a stray `)` from escaping. */
function searchFor(regex: string, check: Validation): ReturnType<typeof validateRegex> {
  validateRegex('expr_match', { regex }, check);
  return validateRegex('expr_match', { regex: `(?s:.*)(?:${regex})(?s:.*)` }, check);
}

function isOneOf(expr: Expr, options: readonly Expr[], check: Validation): Comparison | undefined {
  const subject = subjectOf(expr);
  if (!subject) return undefined;
  const rules = options.flatMap(({ constExpr }) => {
    const { stringValue, boolValue } = constExpr ?? {};
    if (stringValue != null)
      return textRule(subject, textMatcher('exact', stringValue, false), check);
    if (boolValue == null || subject.kind !== 'metadata') return [];
    return metadataRule(subject, { kind: 'equal', value: boolValue });
  });
  if (rules.length < options.length) return undefined;
  const isDefined =
    subject.kind === 'metadata'
      ? metadataRule(subject, { kind: 'present' })
      : textRule(subject, ANY_TEXT, check);
  return { holds: anyOf(rules), isDefined };
}

/** `in` looks among the items of a list, or the keys of an object. */
function isListed(item: Expr, container: Expr): Comparison | undefined {
  const [value, subject] = [item.constExpr?.stringValue, subjectOf(container)];
  if (value == null || subject?.kind !== 'metadata') return undefined;
  const text = textMatcher('exact', value, false) as StringMatcher;
  const among = (kind: 'metadataItems' | 'metadataKeys'): Rule => ({
    kind: 'text',
    subject: { ...subject, kind },
    text,
  });
  return {
    holds: anyOf([among('metadataItems'), among('metadataKeys')]),
    isDefined: metadataRule(subject, { kind: 'container' }),
  };
}

function subjectOf(expr: Expr): Subject | undefined {
  const [root, field, key, ...path] = stepsOf(expr) ?? [];
  const name = `${root}.${field}`;
  if (key === undefined) return ATTRIBUTES.get(name);
  if (name === 'request.headers' && path.length === 0) return header(key.toLowerCase());
  const isMetadata = name === 'metadata.filter_metadata' && path.length > 0;
  return isMetadata ? { kind: 'metadata', filter: key, path } : undefined;
}

/** `a.b['c']` has three steps. */
function stepsOf({ identExpr, selectExpr, callExpr }: Expr): string[] | undefined {
  if (identExpr) return identExpr.name.split('.');
  const [indexed, index] = callExpr?.function === '_[_]' ? callExpr.args : [];
  const operand = selectExpr?.testOnly === false ? selectExpr.operand : indexed;
  const step = selectExpr?.field ?? index?.constExpr?.stringValue;
  const steps = operand && stepsOf(operand);
  return steps && step != null ? [...steps, step] : undefined;
}
