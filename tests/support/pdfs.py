"""Small PDFs, written out by hand."""

import base64
from io import BytesIO

from PIL import Image


def text_pdf(*pages, media_box="0 0 612 792", trailer=""):
    """Each page is its lines, or a string of drawing operators."""
    font = "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>"
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<< /Type /Catalog /Pages 2 0 R >>"]
    objects += [f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>", font]
    for page in pages:
        shown = " ".join(f"({line}) Tj T*" for line in page)
        drawing = page if isinstance(page, str) else f"BT /F 18 Tf 22 TL 72 700 Td {shown} ET"
        objects += [
            f"<< /Type /Page /Parent 2 0 R /MediaBox [{media_box}] /Contents {len(objects) + 2} 0 R"
            " /Resources << /Font << /F 3 0 R >> >> >>",
            f"<< /Length {len(drawing)} >>\nstream\n{drawing}\nendstream",
        ]
    file, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, body in enumerate(objects, start=1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{body}\nendobj\n"
    size = len(objects) + 1
    end = f"trailer\n<< /Size {size} /Root 1 0 R {trailer} >>\nstartxref\n{len(file)}\n%%EOF\n"
    return f"{file}xref\n0 {size}\n{table}{end}".encode("cp1252")


def form_pdf(typed):
    """One page with one field. A reader rebuilds the table of objects that it lacks."""
    font = "/DR << /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    objects = [
        f"/Type /Catalog /Pages 2 0 R /AcroForm << /Fields [4 0 R] {font} >>",
        "/Type /Pages /Kids [3 0 R] /Count 1",
        "/Type /Page /Parent 2 0 R /MediaBox [0 0 200 99] /Annots [4 0 R]",
        f"/Subtype /Widget /FT /Tx /T (name) /V ({typed}) /DA (/F 18 Tf) /Rect [9 9 190 40] /F 4",
    ]
    body = "".join(f"{n} 0 obj\n<< {each} >>\nendobj\n" for n, each in enumerate(objects, start=1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF\n".encode()


def scanned_pdf(*colours):
    first, *others = (Image.new("RGB", (85, 110), colour) for colour in colours)
    first.save(file := BytesIO(), "PDF", save_all=True, append_images=others)
    return file.getvalue()


def as_base64(data):
    return base64.b64encode(data).decode()


def file_part(data, **fields):
    url = f"data:application/pdf;base64,{as_base64(data)}"
    return {"type": "file", "file": {"file_data": url, **fields}}
