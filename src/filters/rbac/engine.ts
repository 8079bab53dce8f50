// Finds the action that a request's rules lead to.
import { matchesString } from '../../resources/matchers';
import type { Regex, StringMatcher, ValueMatcher } from '../../resources/model/matchers';
import { matchesValue } from '../../routing/match';
import { matchesJson } from '../metadata';
import type { Facts } from './facts';
import { Memo, sourceOf } from './memo';
import { type Entry, firstOf } from './rule-index';
import type { Branch, Rule, Subject, Test } from './rules';

type Check = (facts: Facts) => boolean;

/** Callers choose what is matched, so what is remembered of it has a limit. */
const MAX_ANSWERS = 1024;
const MAX_REMEMBERED_LENGTH = 256;

export class Engine<Action> {
  /** Gives undefined if no branch leads to an action. */
  readonly match: (facts: Facts) => Action | undefined;
  /** The ranges of an IPMatcher share the branches that follow them, which are tried only once. */
  private readonly compiled = new Map<readonly Branch<Action>[], Engine<Action>['match']>();
  private readonly answers = new Map<Regex, Map<string, boolean>>();
  private answerCount = 0;
  private readonly memo = new Memo();

  constructor(
    branches: readonly Branch<Action>[],
    /** Whether an action counts against the caller, and so is taken even if its rule is in doubt. */
    private readonly isStrict: (action: Action) => boolean,
  ) {
    this.match = this.compileBranches(branches);
  }

  private compileBranches(branches: readonly Branch<Action>[]): Engine<Action>['match'] {
    const known = this.compiled.get(branches);
    if (known) return known;
    const first = firstOf(
      branches.map(branch => this.compileBranch(branch)),
      this.memo,
    );
    let lastFacts = 0;
    let action: Action | undefined;
    const match = (facts: Facts): Action | undefined => {
      if (facts.id !== lastFacts) action = first(facts);
      lastFacts = facts.id;
      return action;
    };
    this.compiled.set(branches, match);
    return match;
  }

  private compileBranch(branch: Branch<Action>): Entry<Action> {
    const { rule } = branch;
    if ('action' in branch) return this.entry(rule, this.isStrict(branch.action), branch.action);
    const [mayHold, holds] = [this.compile(rule, true), this.compile(rule, false)];
    const match = this.compileBranches(branch.branches);
    const decide = (facts: Facts): Action | undefined => {
      const action = mayHold(facts) ? match(facts) : undefined;
      return action !== undefined && (this.isStrict(action) || holds(facts)) ? action : undefined;
    };
    return { rule, inDoubt: true, decide };
  }

  private entry<T>(rule: Rule, inDoubt: boolean, result: T, isRemembered = false): Entry<T> {
    const holds = this.compile(rule, inDoubt, isRemembered);
    return { rule, inDoubt, decide: facts => (holds(facts) ? result : undefined) };
  }

  /**
   * `inDoubt` is the answer to give where there is no sure one. `isRemembered` says that the rule is
   * part of one whose answers are remembered.
   */
  private compile(rule: Rule, inDoubt: boolean, isRemembered = false): Check {
    if (typeof rule === 'boolean') return () => rule;
    const source = isRemembered ? undefined : sourceOf(rule);
    if (source) return this.memo.of(source, this.compile(rule, inDoubt, true));
    if (rule.kind === 'not') {
      const check = this.compile(rule.rule, !inDoubt, isRemembered);
      return facts => !check(facts);
    }
    if (!('rules' in rule)) return facts => this.answer(rule, inDoubt, facts);
    if (rule.kind === 'or' || (rule.kind === 'either' && inDoubt)) {
      const entries = rule.rules.map(member => this.entry(member, inDoubt, true, isRemembered));
      const first = firstOf(entries, this.memo);
      return facts => first(facts) === true;
    }
    const checks = rule.rules.map(member => this.compile(member, inDoubt, isRemembered));
    return facts => {
      for (const check of checks) if (!check(facts)) return false;
      return true;
    };
  }

  private answer(test: Test, inDoubt: boolean, facts: Facts): boolean {
    switch (test.kind) {
      case 'text': {
        const { subject, text } = test;
        const readings = facts.read(subject, inDoubt);
        return readings?.some(value => this.matches(text, value, subject, facts)) ?? inDoubt;
      }
      case 'header':
        return matchesHeader(test.header, inDoubt, facts);
      case 'template': {
        const pattern = inDoubt ? test.template.loose : test.template.strict;
        return facts.read(test.subject, inDoubt)?.some(path => pattern.test(path)) ?? inDoubt;
      }
      case 'json':
        return facts.knows(test) ? matchesJson(test.value, facts.metadata(test)) : inDoubt;
      case 'localPort': {
        const port = facts.peer.localPort;
        return port ? port >= test.start && port < test.end : inDoubt;
      }
      default:
        return facts[test.kind];
    }
  }

  /** A regex is slow, and names, claims and gRPC methods come again. HTTP's paths may never do. */
  private matches(text: StringMatcher, value: string, subject: Subject, facts: Facts): boolean {
    if (text.kind !== 'regex') return matchesString(text, value);
    const { regex } = text;
    const isPath = subject.kind === 'path' || subject.kind === 'loosePath';
    if (value.length > MAX_REMEMBERED_LENGTH || (isPath && !facts.isCall)) {
      return regex.matches(value);
    }
    const known = this.answers.get(regex)?.get(value);
    if (known !== undefined) return known;
    if (this.answerCount++ % MAX_ANSWERS === 0) this.answers.clear();
    const answer = regex.matches(value);
    const answers = this.answers.get(regex) ?? new Map<string, boolean>();
    this.answers.set(regex, answers.set(value, answer));
    return answer;
  }
}

/** An inverted test holds if no reading matches, so for it more readings make a match less likely. */
function matchesHeader(header: ValueMatcher, inDoubt: boolean, facts: Facts): boolean {
  const values = facts.header(header.name, inDoubt !== header.invert);
  if (values.length <= 1) return matchesValue(header, values[0]);
  const matches = (value: string): boolean => matchesValue(header, value);
  return header.invert ? values.every(matches) : values.some(matches);
}
