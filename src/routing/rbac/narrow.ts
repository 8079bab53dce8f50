// Simplifies policies, given the answers to some of their tests.
import type { Policy, Rule, Test } from './model';

/** Undefined for a test that has to stay. */
export type Answers = (test: Test) => boolean | undefined;

/** The policies that can still be the first to match. What is unchanged is shared, not copied. */
export function narrowPolicies(policies: readonly Policy[], answer: Answers): readonly Policy[] {
  const left: Policy[] = [];
  for (const policy of policies) {
    const rule = narrow(policy.rule, answer);
    if (rule) left.push(rule === policy.rule ? policy : { name: policy.name, rule });
    if (rule === true) break;
  }
  return isSame(left, policies) ? policies : left;
}

function narrow(rule: Rule, answer: Answers): Rule {
  if (typeof rule === 'boolean') return rule;
  switch (rule.kind) {
    case 'not': {
      const inner = narrow(rule.rule, answer);
      if (typeof inner === 'boolean') return !inner;
      return inner === rule.rule ? rule : { kind: 'not', rule: inner };
    }
    case 'and':
    case 'or': {
      const decisive = rule.kind === 'or';
      const rules: Rule[] = [];
      for (const member of rule.rules) {
        const left = narrow(member, answer);
        if (left === decisive) return decisive;
        if (left !== !decisive) rules.push(left);
      }
      if (rules.length < 2) return rules[0] ?? !decisive;
      return isSame(rules, rule.rules) ? rule : { kind: rule.kind, rules };
    }
    default:
      return answer(rule) ?? rule;
  }
}

function isSame<T>(a: readonly T[], b: readonly T[]): boolean {
  return a.length === b.length && a.every((item, i) => item === b[i]);
}
