// Finds what a user of TypeScript can reach from an entry: its exports, and every declaration that
// those name, however indirectly. It reads the declarations that we publish, not the source.
const path = require('node:path');
const ts = require('typescript');

const printer = ts.createPrinter({ removeComments: true, newLine: ts.NewLineKind.LineFeed });

const isPrivate = member =>
  !ts.isConstructorDeclaration(member) &&
  (ts.getCombinedModifierFlags(member) & ts.ModifierFlags.Private ||
    (member.name && ts.isPrivateIdentifier(member.name)));

const statementOf = node =>
  ts.findAncestor(node, ({ parent }) => parent && ts.isSourceFile(parent));

/** A declaration as its user sees it, without comments, private members or our file names. */
function print(statement) {
  const visible = ts.isClassDeclaration(statement)
    ? ts.factory.updateClassDeclaration(
        statement,
        statement.modifiers,
        statement.name,
        statement.typeParameters,
        statement.heritageClauses,
        statement.members.filter(member => !isPrivate(member)),
      )
    : statement;
  return printer
    .printNode(ts.EmitHint.Unspecified, visible, statement.getSourceFile())
    .replace(/^export /, '')
    .replace(/import\(["']\.[^)]*\)\./g, '');
}

class Declarations {
  #checker;
  #program;
  #dist;

  /** `files` are the `.d.ts` files of the entries, all under `dist`. */
  constructor(dist, files) {
    this.#dist = dist;
    this.#program = ts.createProgram(files, {
      module: ts.ModuleKind.Node16,
      target: ts.ScriptTarget.ES2022,
      types: ['node'],
    });
    this.#checker = this.#program.getTypeChecker();
  }

  /** Gives `{ name, symbol, isValue }` for each export. */
  exportsOf(file) {
    const source = this.#program.getSourceFile(file);
    if (!source) throw new Error(`${file} is missing. Run \`npm run build\` first.`);
    const module = this.#checker.getSymbolAtLocation(source);
    return (module ? this.#checker.getExportsOfModule(module) : []).map(alias => {
      const symbol = this.#resolve(alias);
      const isTypeOnly = alias.declarations.some(ts.isTypeOnlyExportDeclaration);
      const isValue = !isTypeOnly && Boolean(symbol.flags & ts.SymbolFlags.Value);
      return { name: alias.name, symbol, isValue };
    });
  }

  /** Gives the text of each of our symbols that `roots` reach, and the packages that they use. */
  reach(roots) {
    const symbols = new Set(roots);
    const packages = new Set();
    const visit = node => {
      if (ts.isImportTypeNode(node)) packages.add(node.argument.literal.text);
      const named = ts.isIdentifier(node) && this.#checker.getSymbolAtLocation(node);
      if (named) {
        const origin = named.declarations
          ?.map(statementOf)
          .find(it => it && ts.isImportDeclaration(it));
        if (origin) packages.add(origin.moduleSpecifier.text);
        const symbol = this.#resolve(named);
        if (origin && !symbol.declarations) {
          throw new Error(
            `${node.getSourceFile().fileName} needs ${node.text}, which is internal.`,
          );
        }
        if (this.#statementsOf(symbol).length > 0) symbols.add(symbol);
      }
      ts.forEachChild(node, visit);
    };
    for (const symbol of symbols) this.#statementsOf(symbol).forEach(visit);
    return {
      texts: new Map([...symbols].map(it => [it, this.#statementsOf(it).map(print).join('\n')])),
      packages: [...packages].filter(name => !name.startsWith('.')).sort(),
    };
  }

  #resolve(symbol) {
    return symbol.flags & ts.SymbolFlags.Alias ? this.#checker.getAliasedSymbol(symbol) : symbol;
  }

  /** The top-level statements of ours that declare it. A member or a parameter has none. */
  #statementsOf(symbol) {
    return (symbol.declarations ?? [])
      .filter(node => !path.relative(this.#dist, node.getSourceFile().fileName).startsWith('..'))
      .map(node => (ts.isVariableDeclaration(node) ? node.parent.parent : node))
      .filter(node => node.parent && ts.isSourceFile(node.parent));
  }
}

module.exports = { Declarations };
