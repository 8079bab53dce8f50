const { CONTENDERS, format } = require('./report');
const { INCUMBENT, OURS, PLAIN } = require('./rig');

const COLOURS = { [PLAIN]: '#9aa5b1', [INCUMBENT]: '#d9822b', [OURS]: '#1f6fb2' };
const NAMES = {
  [PLAIN]: 'plain or bare grpc-js',
  [INCUMBENT]: '@grpc/grpc-js-xds',
  [OURS]: 'xds-mesh',
};
const [WIDTH, LEFT, LONGEST_BAR, BAR] = [820, 330, 400, 14];
/** The legend names gRPC libraries, and a longer bar of throughput would be the better one. */
const UNCHARTED = /^(HTTP|Linkerd) /;

/** An SVG of the costs that were measured for both libraries, each row to a scale of its own. */
function drawChart(rows) {
  const shapes = CONTENDERS.map((contender, i) => {
    const x = LEFT + i * 150;
    return `<rect x="${x}" y="14" width="12" height="12" fill="${COLOURS[contender]}"/><text x="${x + 17}" y="24">${NAMES[contender]}</text>`;
  });
  shapes.push('<text x="16" y="24" font-weight="bold">Shorter is better</text>');
  let y = 46;
  for (const { label, unit, figures } of rows.filter(
    row => row.ratio && !UNCHARTED.test(row.label),
  )) {
    const bars = CONTENDERS.filter(contender => figures[contender].text);
    const longest = Math.max(...bars.map(contender => figures[contender].value));
    const middle = y + (bars.length * BAR) / 2 + 4;
    shapes.push(`<text x="${LEFT - 10}" y="${middle}" text-anchor="end">${label}</text>`);
    for (const contender of bars) {
      const { value } = figures[contender];
      const width = Math.max(Math.round((LONGEST_BAR * value) / longest), 1);
      shapes.push(
        `<rect x="${LEFT}" y="${y}" width="${width}" height="${BAR - 2}" fill="${COLOURS[contender]}"/>`,
        `<text x="${LEFT + width + 6}" y="${y + 10}" font-size="11">${format(value)}${unit}</text>`,
      );
      y += BAR;
    }
    y += BAR;
  }
  return `<svg xmlns="http://www.w3.org/2000/svg" width="${WIDTH}" height="${y}" viewBox="0 0 ${WIDTH} ${y}" font-family="sans-serif" font-size="13" fill="#1f2933">
<rect width="${WIDTH}" height="${y}" fill="#fff"/>
${shapes.join('\n')}
</svg>
`;
}

module.exports = { drawChart };
